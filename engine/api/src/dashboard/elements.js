// Builds elements. A string is always appended as text, so nothing that a user wrote is ever parsed.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child !== null));
  return element;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const faint = (text) => html("p", { class: "faint" }, text);

export const state = (name) => html("span", { class: `state ${name}` }, name);

/** Parents before their children, each as `{ item, depth }`. An item whose parent is not there is a root. */
export function inTreeOrder(items, keyOf, parentOf) {
  const keys = new Set(items.map(keyOf));
  const children = Map.groupBy(items, (item) => (keys.has(parentOf(item)) ? parentOf(item) : null));
  const below = (key, depth) => (children.get(key) ?? []).map((item) => ({ item, depth })).reverse();
  const [ordered, pending] = [[], below(null, 0)];
  while (pending.length > 0) {
    const next = pending.pop();
    ordered.push(next);
    pending.push(...below(keyOf(next.item), next.depth + 1));
  }
  return ordered;
}
