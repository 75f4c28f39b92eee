// Polls the server's running totals and draws their recent change. Names reach the page only as
// `textContent` or `title`, never as markup.

import { formFor } from "./form.js";
import { layOut } from "./layout.js";

const POLL_MS = 1000;
const WINDOW_S = 10;
const MOST_PORTS = 5;
const LEAST_ZOOM = 0.7;

const main = document.querySelector("main");
const login = document.querySelector("#login");
const samples = [];
let views = new Map();

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const best = (items, value) => items.reduce((a, b) => (value(b) > value(a) ? b : a));
const named = (items, name) => items?.find((item) => item.name === name);
const clone = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
const whole = (value) => Math.round(value).toLocaleString("en");
const brief = (value) => (value < 100 ? String(Number(value.toPrecision(2))) : whole(value));
const percent = (share) => `${Math.round(100 * share)}%`;

function duration(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  if (seconds < 1e-3) return `${whole(seconds * 1e6)} µs`;
  return seconds < 1 ? `${brief(seconds * 1e3)} ms` : `${brief(seconds)} s`;
}

// Leaves equal text alone, so that a reader's selection lasts.
function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function fill(root, texts) {
  for (const [selector, text] of Object.entries(texts)) write(root.querySelector(selector), text);
}

function setState(element, state) {
  write(element, state);
  element.dataset.state = state;
}

// Says a nested pipeline's name once: "read/recognize+read/spell" is "read/recognize+spell".
function shortName(name) {
  const first = name.split("+")[0];
  return name.replaceAll(`+${first.slice(0, first.lastIndexOf("/") + 1)}`, "+");
}

function portsNode(label, names) {
  const element = document.createElement("div");
  const isLong = names.length > MOST_PORTS;
  const shown = isLong ? names.slice(0, MOST_PORTS - 1) : names;
  const lines = [label, ...shown, ...(isLong ? [`and ${names.length - shown.length} more`] : [])];
  for (const line of lines) element.appendChild(document.createElement("p")).textContent = line;
  element.className = "ports";
  element.title = names.join("\n");
  return { element, width: 96, height: 14 + 18 * lines.length, from: [] };
}

function build(pipeline, hasForm) {
  const root = clone("pipeline");
  const view = { root, nodes: new Map() };
  root.querySelector(".running").hidden = !pipeline.stages;
  if (!pipeline.stages) return view;
  if (hasForm) root.append(formFor(pipeline.name));
  const { nodes } = view;
  const origins = (names) => names.map((name) => nodes.get(name)).filter(Boolean);
  nodes.set(null, portsNode("inputs", pipeline.inputs));
  for (const stage of pipeline.stages) {
    const element = clone("stage");
    const heading = element.querySelector("h3");
    heading.textContent = shortName(stage.name);
    heading.classList.toggle("long", heading.textContent.length > 17);
    element.title = `${stage.modules.join("\n")}\non worker ${stage.worker}`;
    nodes.set(stage.name, { element, width: 184, height: 176, from: origins(stage.from) });
  }
  const outputs = { ...portsNode("outputs", pipeline.outputs), from: origins(pipeline.outputs_from) };
  const all = [...nodes.values(), outputs];
  const { width, height, paths } = layOut(all);
  const drawing = root.querySelector(".drawing");
  const svg = drawing.querySelector("svg");
  const px = (box) => Object.fromEntries(Object.entries(box).map(([key, n]) => [key, `${n}px`]));
  Object.assign(drawing.style, px({ width, height }));
  for (const path of paths) {
    svg.appendChild(document.createElementNS(svg.namespaceURI, "path")).setAttribute("d", path);
  }
  for (const { element, x, y, width, height } of all) {
    Object.assign(drawing.appendChild(element).style, px({ left: x, top: y, width, height }));
  }
  return { ...view, width };
}

// The change in some totals. Those that fell were reset by a reload or a restart.
function change(now, before, keys) {
  const isComparable = before && keys.every((key) => now[key] >= before[key]);
  return Object.fromEntries(keys.map((key) => [key, now[key] - (isComparable ? before[key] : 0)]));
}

function measure(pipeline, before, seconds) {
  const keys = ["tasks", "calls", "queue_s", "transfer_s", "compute_s"];
  const measured = pipeline.stages.map((stage) => {
    const worker = named(pipeline.workers, stage.worker);
    const places = worker.replicas * worker.concurrency;
    const recent = change(stage, named(before.stages, stage.name), keys);
    return { stage, worker, places, recent, load: recent.compute_s / places / seconds };
  });
  // A task counts when it ends, so long ones can bring more time than the window has.
  for (const worker of pipeline.workers) {
    const own = measured.filter((each) => each.worker === worker);
    const total = sum(own, (each) => each.load);
    for (const each of own) each.load /= Math.max(total, 1);
  }
  return measured;
}

// The heaviest stage of the busiest worker, since the stages of a worker share its replicas.
function findBottleneck(measured, weight) {
  if (!sum(measured, weight)) return null;
  const together = ({ worker }) => measured.filter((other) => other.worker === worker);
  return best(together(best(measured, (each) => sum(together(each), weight))), weight);
}

function showStage(element, { stage, worker, recent, load }, seconds, isBottleneck) {
  const basis = recent.tasks ? recent : stage;
  const batches = basis.calls > basis.tasks ? `, batch ${brief(basis.calls / basis.tasks)}` : "";
  fill(element, {
    ".where": `on ${worker.name}${worker.replicas > 1 ? ` × ${worker.replicas}` : ""}`,
    ".load b": percent(load),
    ".waiting": stage.queued ? `${whole(stage.queued)} waiting` : "",
    ".calls": `${brief(recent.calls / seconds)} calls/s${batches}`,
  });
  const cells = element.querySelectorAll(".times dd");
  const times = [basis.queue_s, basis.transfer_s, basis.compute_s];
  times.forEach((total, index) => write(cells[index], duration(total / basis.tasks)));
  element.querySelector(".meter i").style.width = percent(load);
  element.classList.toggle("bottleneck", isBottleneck);
}

function showWorkers(body, workers, measured) {
  workers.forEach((worker, index) => {
    const row = body.rows[index] ?? body.insertRow();
    const load = sum(measured, (each) => (each.worker === worker ? each.load : 0));
    const { name, device, ready, replicas, threads, restarts } = worker;
    const texts = [name, device, `${ready} of ${replicas}`, threads ?? "–", restarts, percent(load)];
    texts.forEach((text, at) => write(row.cells[at] ?? row.insertCell(), String(text)));
  });
}

function showStreamsAndSessions(root, { streams, sessions }, before, seconds) {
  const recent = change(streams, before.streams, ["started", "chunks", "first_chunk_s"]);
  const basis = recent.started ? recent : streams;
  fill(root, {
    ".streams": whole(streams.open),
    ".chunks": brief(recent.chunks / seconds),
    ".first-chunk": duration(basis.first_chunk_s / basis.started),
    ".sessions": whole(sessions.live),
    ".session-state": `${brief(sessions.state_bytes / 2 ** 10)} kB`,
  });
  for (const figure of root.querySelectorAll(".of-streams")) figure.hidden = !streams.open && !streams.started;
  for (const figure of root.querySelectorAll(".of-sessions")) figure.hidden = !sessions.live;
}

function showRunning({ root, nodes, width }, pipeline, before, seconds) {
  const totals = (from) => from.requests && { ok: from.requests.ok, s: from.request_seconds.ok };
  const recent = change(totals(pipeline), totals(before), ["ok", "s"]);
  const basis = recent.ok ? recent : totals(pipeline);
  const { requests } = pipeline;
  const measured = measure(pipeline, before, seconds);
  const current = findBottleneck(measured, (each) => each.load);
  const bottleneck = current ?? findBottleneck(measured, (each) => each.stage.compute_s / each.places);
  const when = current ? "" : "No task ended lately. Since the start: ";
  fill(root, {
    ".verdict": bottleneck ? `${when}${shortName(bottleneck.stage.name)} sets the pace` : "No task has ended yet",
    ".rate": brief(recent.ok / seconds),
    ".latency": duration(basis.s / basis.ok),
    ".in-flight": whole(requests.running),
    ".succeeded": whole(requests.ok),
    ".failed": whole(requests.failed + requests.deadline + requests.unavailable),
    ".refused": whole(requests.refused),
    ".memory": `${brief(pipeline.memory.managed_bytes / 2 ** 20)} MB`,
  });
  showStreamsAndSessions(root, pipeline, before, seconds);
  for (const each of measured) {
    showStage(nodes.get(each.stage.name).element, each, seconds, each === bottleneck);
  }
  showWorkers(root.querySelector("tbody"), pipeline.workers, measured);
  const drawing = root.querySelector(".drawing");
  drawing.style.zoom = Math.max(LEAST_ZOOM, Math.min(1, (drawing.parentElement.clientWidth - 1) / width));
}

function show(status) {
  samples.push(status);
  while (samples.length > 2 && status.time - samples[1].time >= WINDOW_S) samples.shift();
  const seconds = status.time - samples[0].time || Infinity;
  const pipelines = status.pipelines.toSorted((a, b) => !a.stages - !b.stages);
  const shapes = pipelines.map(({ name, inputs, outputs, outputs_from, stages, workers }) => {
    const graph = stages?.map((stage) => [stage.name, stage.from, stage.worker]);
    return JSON.stringify([name, inputs, outputs, outputs_from, graph, workers?.length]);
  });
  if (shapes.join() !== [...views.keys()].join()) {
    views = new Map(shapes.map((shape, at) => [shape, views.get(shape) ?? build(pipelines[at], status.has_form)]));
    main.replaceChildren(...[...views.values()].map((view) => view.root));
  }
  if (!pipelines.length) write(main, "This server has no pipelines.");
  pipelines.forEach((pipeline, at) => {
    const view = views.get(shapes[at]);
    fill(view.root, { h2: pipeline.name, ".problem": pipeline.problem ?? "" });
    setState(view.root.querySelector(".state"), pipeline.state);
    const before = named(samples[0].pipelines, pipeline.name) ?? {};
    if (pipeline.stages) showRunning(view, pipeline, before, seconds);
  });
}

// Returns the state of the connection.
async function refresh() {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  let reply, status;
  try {
    reply = await fetch("status.json", { headers, signal: AbortSignal.timeout(15_000) });
    status = reply.ok ? await reply.json() : null;
  } catch {
    return "no answer";
  }
  login.hidden = reply.status !== 401;
  fill(login, { ".problem": token ? "That token is wrong." : "" });
  if (!status) return login.hidden ? "no answer" : "locked";
  show(status);
  return status.ready ? "live" : "not ready";
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  // No token has other characters, and `fetch` would throw at some.
  sessionStorage.setItem("token", login.elements[0].value.trim().replace(/[^!-~]/g, "?"));
  login.reset();
});

async function poll() {
  try {
    const state = await refresh();
    setState(document.querySelector("#connection"), state);
    main.classList.toggle("stale", state === "no answer" || state === "locked");
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

poll();
