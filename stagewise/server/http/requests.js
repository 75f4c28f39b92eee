// Calls a pipeline over the REST port, with the token that the page was given.

// Fails with the server's own message.
export async function call(pipeline, options = {}) {
  const token = sessionStorage.getItem("token");
  const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  const reply = await fetch(`pipelines/${encodeURIComponent(pipeline)}`, { ...options, headers });
  if (reply.ok) return reply;
  // A proxy's refusal is not in the server's form.
  const body = await reply.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the request failed with status ${reply.status}`);
}

export function post(pipeline, body, accept, options) {
  const headers = { "Content-Type": "application/json", Accept: accept };
  return call(pipeline, { method: "POST", body, headers, ...options });
}

// An object from pairs of a key and JSON text.
export function objectText(pairs) {
  return `{${pairs.map(([key, text]) => `${JSON.stringify(key)}:${text}`).join(",")}}`;
}

// The outputs of each chunk. Fails at an `error` event, or if the stream is cut off.
export async function* chunksOf(reply) {
  for await (const { event, data } of eventsOf(reply)) {
    if (event === "done") return;
    // Looking at each value is slow, so it is done only where one may be that large.
    const message = JSON.parse(data, /[^.\d]\d{16}/.test(data) ? keepLargeIntegers : undefined);
    if (event === "error") throw new Error(message.error.message);
    yield message.outputs;
  }
  throw new Error("the connection closed before the result was complete");
}

// `EventSource` can send neither a body nor a token. This server ends lines with a line feed alone.
async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let fields = {};
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = piece.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) {
      const [, name, value] = line.match(/^([^:]*):? ?(.*)$/s);
      if (line) {
        fields[name] = value;
      } else {
        if (fields.event || fields.data) yield fields;
        fields = {};
      }
    }
  }
}

// A script's numbers would round an int64.
function keepLargeIntegers(_, value, { source } = {}) {
  return source && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value;
}
