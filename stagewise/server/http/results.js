// Shows a request's outputs as its chunks arrive. A stream may be endless, so only its end is kept.

import { caption, make } from "./elements.js";
import { Sound, arePixels, release, showFile, showPixels } from "./media.js";

const MOST_CHARACTERS = 100_000;
const MOST_ELEMENTS = 100;

const isFile = (value) => typeof value?.base64 === "string" && Object.keys(value).length === 1;
const isSamples = (value) => Array.isArray(value) && value.every((item) => typeof item !== "object");

export class Results {
  element = make("div", { className: "results" });
  #outputs = new Map();
  #rate;

  // `speech` names the ports of that API's roles, if the pipeline offers it.
  constructor(ports, speech) {
    this.#rate = speech?.sample_rate ?? "sample_rate";
    const hasRate = Object.hasOwn(ports, this.#rate);
    const isAudio = (name) => name === speech?.audio || (name !== this.#rate && name.includes("audio"));
    const isSound = (name, { dtype }) => hasRate && isAudio(name) && (dtype ?? "float").includes("float");
    for (const [name, port] of Object.entries(ports)) this.#addOutput(name, port, isSound(name, port));
  }

  #addOutput(name, port, isSound) {
    this.#outputs.set(name, new Output(name, port, isSound));
    this.element.append(this.#outputs.get(name).element);
  }

  add(chunk) {
    for (const [name, value] of Object.entries(chunk)) {
      // A reload may have added an output since the form was made.
      if (!this.#outputs.has(name)) this.#addOutput(name, {}, false);
      this.#outputs.get(name).add(value);
    }
    const [rate] = [chunk[this.#rate]].flat();
    if (rate > 0) for (const output of this.#outputs.values()) output.sound?.setRate(Math.round(rate));
  }

  remove() {
    release(this.element);
    this.element.remove();
  }
}

class Output {
  #values = make("div", { className: "values", tabIndex: 0 });
  #note = make("small");
  #text = null;
  #frame = null;

  constructor(name, port, isSound) {
    Object.assign(this, { name, port, sound: isSound ? new Sound() : null });
    this.element = make("div", { className: "output", hidden: true }, caption(name, port), this.#note, this.#values);
  }

  add(value) {
    if (this.port.stream) this.#followEnd();
    this.element.hidden = false;
    if (this.sound && isSamples(value)) {
      if (!this.sound.element.parentNode) this.#values.append(this.sound.element);
      this.sound.add(value);
    } else if (this.port.stream && this.#isText(value)) {
      this.#addText(value);
    } else {
      this.#text = null;
      this.#append(this.#show(value));
    }
  }

  // Unless the reader has scrolled back. Once a frame, since measuring lays the page out.
  #followEnd() {
    if (this.#frame) return;
    const box = this.#values;
    const isAtEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 2;
    this.#frame = requestAnimationFrame(() => {
      this.#frame = null;
      if (isAtEnd) box.scrollTop = box.scrollHeight;
    });
  }

  // A float such as "NaN" comes as a string too.
  #isText(value) {
    return typeof value === "string" && (this.port.dtype ?? "string") === "string";
  }

  #addText(piece) {
    if (!this.#text) {
      this.#text = new Text();
      this.#append(make("pre", {}, this.#text));
    }
    this.#text.appendData(piece);
    if (this.#text.length <= MOST_CHARACTERS) return;
    this.#text.deleteData(0, this.#text.length - MOST_CHARACTERS);
    this.#note.textContent = `Only the last ${MOST_CHARACTERS.toLocaleString("en")} characters are shown.`;
  }

  #append(element) {
    this.#values.append(element);
    if (this.#values.childElementCount <= MOST_ELEMENTS) return;
    release(this.#values.firstElementChild);
    this.#values.firstElementChild.remove();
    this.#note.textContent = `Only the last ${MOST_ELEMENTS} elements are shown.`;
  }

  #show(value) {
    const { dtype } = this.port;
    if (dtype === "json") return showText(JSON.stringify(value, null, 2));
    if (typeof value === "string") return showText(value);
    if (isFile(value)) return showFile(this.name, value.base64);
    if (dtype === "uint8" && arePixels(value)) return showPixels(this.name, value);
    const isItem = (item) => isFile(item) || (dtype === "uint8" && arePixels(item)) || this.#isText(item);
    if (!Array.isArray(value) || !value.length || !value.every(isItem)) return showText(JSON.stringify(value));
    const items = value.slice(0, MOST_ELEMENTS).map((item) => make("li", {}, this.#show(item)));
    const rest = value.length > items.length ? [make("small", {}, `and ${value.length - items.length} more`)] : [];
    return make("div", {}, make("ol", { start: 0 }, ...items), ...rest);
  }
}

function showText(text) {
  const more = text.length - MOST_CHARACTERS;
  const rest = more > 0 ? [make("small", {}, ` and ${more.toLocaleString("en")} more characters`)] : [];
  return make("pre", {}, text.slice(0, MOST_CHARACTERS), ...rest);
}
