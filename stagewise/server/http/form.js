// A form that sends a request to one pipeline, made from its signature.

import { make } from "./elements.js";
import { fieldFor } from "./fields.js";
import { call, chunksOf, objectText, post } from "./requests.js";
import { Results } from "./results.js";

const forms = new Map();

// The same form whenever a pipeline is drawn again, so that a reload loses no input or stream.
export function formFor(name) {
  if (!forms.has(name)) forms.set(name, new Form(name));
  forms.get(name).refresh();
  return forms.get(name).element;
}

class Form {
  #pipeline;
  #description = null;
  #fields = new Map();
  #session = null;
  #running = null;
  #results = null;

  #inputs = make("div", { className: "fields" });
  #send = make("button", {}, "Send");
  #cancel = make("button", { type: "button", onclick: () => this.#running.abort() }, "Cancel");
  #end = make("button", { type: "button", onclick: () => this.#endSession() }, "End session");
  #progress = make("span", { className: "progress", role: "status" });
  #sessionNote = make("small", { className: "session" });
  #problem = make("p", { className: "problem", role: "alert" });

  constructor(pipeline) {
    this.#pipeline = pipeline;
    const buttons = [this.#send, this.#cancel, this.#end];
    const actions = make("div", { className: "actions" }, ...buttons, this.#progress, this.#sessionNote);
    const form = make("form", {}, this.#inputs, actions, this.#problem);
    this.element = make("details", { className: "request" }, make("summary", {}, "Send a request"), form);
    this.element.addEventListener("toggle", () => this.refresh());
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit();
    });
    addEventListener("pagehide", () => this.#endSession());
    this.#showState();
  }

  // Reads the signature, and keeps each field whose type is unchanged.
  async refresh(signal) {
    if (!this.element.open) return;
    try {
      this.#description = await (await call(this.#pipeline, { signal })).json();
    } catch (error) {
      this.#problem.textContent = error.message;
      return;
    }
    const entries = Object.entries(this.#description.inputs).map(([name, port]) => {
      const key = JSON.stringify([name, port.dtype, port.shape, port.sequence, port.optional]);
      return [key, this.#fields.get(key) ?? fieldFor(name, port)];
    });
    if (entries.map(([key]) => key).join() !== [...this.#fields.keys()].join()) {
      this.#fields = new Map(entries);
      this.#inputs.replaceChildren(...entries.map(([, field]) => field.element));
    }
    this.#showState();
  }

  async #submit() {
    const { signal } = (this.#running = new AbortController());
    const started = performance.now();
    this.#results?.remove();
    this.#problem.textContent = "";
    this.#progress.textContent = "running";
    this.#showState();
    try {
      // A reload can change a type and leave the drawing as it is.
      await this.refresh(signal);
      this.#results = new Results(this.#description.outputs, this.#description.api?.speech);
      this.element.append(this.#results.element);
      for await (const chunk of chunksOf(await this.#request(signal))) {
        signal.throwIfAborted();
        this.#results.add(chunk);
      }
      this.#progress.textContent = `done in ${Math.round(performance.now() - started).toLocaleString("en")} ms`;
    } catch (error) {
      this.#progress.textContent = signal.aborted ? "cancelled" : "failed";
      this.#problem.textContent = signal.aborted ? "" : error.message;
      // Hanging up is what cancels the work, should the fault be the page's own.
      this.#running.abort();
    }
    this.#running = null;
    this.#showState();
  }

  async #request(signal) {
    const values = await Promise.all([...this.#fields.values()].map(async (field) => [field.name, await field.read()]));
    const body = [["inputs", objectText(values.filter(([, text]) => text !== undefined))]];
    const starts = this.#description.needs_session && !this.#session;
    if (starts) this.#session = `page-${crypto.getRandomValues(new BigUint64Array(2)).join("")}`;
    if (starts) body.push(["session_start", "true"]);
    if (this.#session) body.push(["session", JSON.stringify(this.#session)]);
    try {
      return await post(this.#pipeline, objectText(body), "text/event-stream", { signal });
    } catch (error) {
      // The server may or may not have started it, so the next request starts another.
      if (starts) this.#endSession();
      throw error;
    }
  }

  #endSession() {
    if (!this.#session) return;
    const body = JSON.stringify({ inputs: {}, session: this.#session, session_end: true });
    this.#session = null;
    this.#showState();
    // If this fails, the session is gone already, or will expire.
    post(this.#pipeline, body, "application/json", { keepalive: true }).catch(() => {});
  }

  #showState() {
    const hasSessions = Boolean(this.#description?.needs_session || this.#session);
    this.#send.disabled = !this.#description || Boolean(this.#running);
    this.#cancel.disabled = !this.#running;
    this.#end.hidden = this.#sessionNote.hidden = !hasSessions;
    this.#end.disabled = !this.#session || Boolean(this.#running);
    this.#sessionNote.textContent = `The next request ${this.#session ? "continues the" : "starts a"} session.`;
  }
}
