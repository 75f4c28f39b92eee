// Shows files, pixels and samples as images and sound.

import { make } from "./elements.js";

const MOST_SOUND_MB = 64;
// Loading a player is slow, so it is not done for each chunk.
const LOAD_EVERY_MS = 300;
// By a file's first bytes. SVG and HTML are left out, since they can hold scripts.
const FORMATS = [
  [/^\x89PNG/, "image/png"],
  [/^\xff\xd8\xff/, "image/jpeg"],
  [/^GIF8[79]a/, "image/gif"],
  [/^RIFF....WEBP/s, "image/webp"],
  [/^RIFF....WAVE/s, "audio/wav"],
  [/^OggS/, "audio/ogg"],
  [/^fLaC/, "audio/flac"],
  [/^(ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb])/, "audio/mpeg"],
];

// Frees the files that an element shows, which would otherwise last as long as the page.
export function release(element) {
  for (const user of element.querySelectorAll("a, audio")) URL.revokeObjectURL(user.href ?? user.src);
}

export function showFile(name, base64) {
  const content = atob(base64);
  const type = FORMATS.find(([start]) => start.test(content))?.[1] ?? "application/octet-stream";
  const bytes = new Uint8Array(content.length).map((_, at) => content.charCodeAt(at));
  const url = URL.createObjectURL(new Blob([bytes], { type }));
  const link = make("a", { href: url, download: name }, `save ${bytes.length.toLocaleString("en")} bytes`);
  if (type.startsWith("image/")) return make("figure", {}, make("img", { src: url, alt: name }), link);
  if (type.startsWith("audio/")) return make("figure", {}, make("audio", { src: url, controls: true }), link);
  return make("figure", {}, link);
}

// Whether these are rows of grey, RGB or RGBA pixels.
export function arePixels(rows) {
  const pixel = rows?.[0]?.[0];
  return Array.isArray(pixel) && [1, 3, 4].includes(pixel.length) && typeof pixel[0] === "number";
}

export function showPixels(name, rows) {
  const image = new ImageData(rows[0].length, rows.length);
  rows.flat().forEach(([red, green = red, blue = red, alpha = 255], at) => {
    image.data.set([red, green, blue, alpha], 4 * at);
  });
  const canvas = make("canvas", { width: image.width, height: image.height, role: "img", ariaLabel: name });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return make("figure", {}, canvas);
}

// One player for samples that may still be arriving. At the end of what it has, it goes on with the rest.
export class Sound {
  #player = make("audio", { controls: true, onended: () => this.#load() });
  #note = make("small");
  #pieces = [];
  #count = 0;
  #loadedCount = 0;
  #rate = null;
  #isCut = false;
  #timer = null;
  element = make("figure", {}, this.#player, this.#note);

  add(samples) {
    this.#isCut ||= 4 * (this.#count + samples.length) > MOST_SOUND_MB * 2 ** 20;
    if (!this.#isCut && samples.length) {
      this.#pieces.push(Float32Array.from(samples));
      this.#count += samples.length;
    }
    this.#updateSoon();
  }

  setRate(rate) {
    this.#rate = rate;
    this.#updateSoon();
  }

  #updateSoon() {
    this.#timer ??= setTimeout(() => {
      this.#timer = null;
      const length = this.#rate ? `${(this.#count / this.#rate).toFixed(1)} s` : `${this.#count} samples, and no rate`;
      this.#note.textContent = this.#isCut ? `${length}; what is past ${MOST_SOUND_MB} MB is not kept` : length;
      if (this.#player.paused) this.#load();
    }, LOAD_EVERY_MS);
  }

  #load() {
    const player = this.#player;
    if (!this.#rate || this.#loadedCount === this.#count || !player.isConnected) return;
    const { currentTime, ended, src } = player;
    this.#loadedCount = this.#count;
    this.#pieces = [new Blob(this.#pieces)];
    const parts = [waveHeader(this.#rate, 4 * this.#count), ...this.#pieces];
    player.src = URL.createObjectURL(new Blob(parts, { type: "audio/wav" }));
    URL.revokeObjectURL(src);
    player.currentTime = currentTime;
    // A new source or a pause interrupts this, which is no fault.
    if (ended) player.play().catch(() => {});
  }
}

// For one channel of float32.
function waveHeader(rate, size) {
  const [long, short] = [Uint32Array, Uint16Array].map((kind) => (...numbers) => kind.from(numbers));
  const format = [long(16), short(3, 1), long(rate, 4 * rate), short(4, 32)];
  return new Blob(["RIFF", long(36 + size), "WAVEfmt ", ...format, "data", long(size)]);
}
