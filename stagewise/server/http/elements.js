// Makes elements. A string among the children becomes a text node, never markup.

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// A port's name and type, as `stagewise check` writes them.
export function caption(name, { dtype, shape, sequence, stream }, ...notes) {
  const axes = shape && dtype !== "json" ? ` [${shape.join(", ")}]` : "";
  const type = `${stream ? "stream of " : sequence ? "sequence of " : ""}${dtype ?? "any"}${axes}`;
  const details = [type, ...notes].filter(Boolean).join(", ");
  return make("span", {}, make("b", {}, name), " ", make("small", {}, details));
}
