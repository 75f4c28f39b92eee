// A form field for each input. `read` gives the value as JSON text, or nothing if it is left out.

import { caption, make } from "./elements.js";

export function fieldFor(name, port) {
  const axes = (port.shape?.length ?? 0) + (port.sequence ? 1 : 0);
  const kind = (axes <= 1 && { string: textField, bytes: fileField }[port.dtype]) || jsonField;
  const { control, note, read } = kind(port, axes === 1);
  const element = make("label", {}, caption(name, port, note, port.optional && "optional"), control);
  async function readNamed() {
    try {
      return port.optional && !control.value ? undefined : await read();
    } catch (error) {
      throw new Error(`input '${name}' ${error.message}`);
    }
  }
  return { name, element, read: readNamed };
}

function textField(port, isList) {
  const control = make("textarea", { rows: 2 });
  const lines = () => (control.value ? control.value.replace(/\n$/, "").split("\n") : []);
  return { control, note: isList && "one on each line", read: () => JSON.stringify(isList ? lines() : control.value) };
}

function fileField(port, isList) {
  const control = make("input", { type: "file", multiple: isList });
  async function read() {
    const files = await Promise.all([...control.files].map(encoded));
    if (!files.length) throw new Error("needs a file");
    return JSON.stringify(isList ? files : files[0]);
  }
  return { control, read };
}

function encoded(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ base64: reader.result.split(";base64,")[1] ?? "" });
    reader.onerror = () => reject(new Error(`cannot be read: ${reader.error.message}`));
    reader.readAsDataURL(file.slice());
  });
}

function jsonField(port) {
  const control = make("textarea", { rows: 2, spellcheck: false, className: "code", placeholder: example(port) });
  function read() {
    if (!control.value.trim()) throw new Error("needs a value");
    try {
      JSON.parse(control.value);
    } catch (error) {
      throw new Error(`is not JSON: ${error.message}`);
    }
    // Sent as typed, since a script's numbers would round a large integer.
    return control.value;
  }
  return { control, note: port.dtype !== "json" && "as JSON", read };
}

function example({ dtype, shape, sequence }) {
  if (!dtype || dtype === "json") return "";
  const item = { bool: "true", string: '"text"', bytes: '{"base64": "…"}' }[dtype] ?? "0";
  const axes = [...(sequence ? [-1] : []), ...(shape ?? [])];
  const nest = (inner, size, at) =>
    at === axes.length - 1 && size >= 0 && size <= 4 ? `[${Array(size).fill(inner).join(", ")}]` : `[${inner}, …]`;
  // A lone value would look like a default.
  return axes.length ? axes.reduceRight(nest, item) : "";
}
