// Every view has an address: #/project/view/item?params.

import { Store } from "./ui.js";

/** @param {Params} params  Those that are empty, zero or false are left out. */
export function query(params) {
  const pairs = Object.entries(params).filter(([, value]) => value);
  const text = new URLSearchParams(pairs.map(([name, value]) => [name, String(value)])).toString();
  return text && `?${text}`;
}

/** @param {string} text */
function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** @returns {Address} */
function read() {
  const [path, search = ""] = location.hash.split("?");
  const [, project = "", view = "", item = ""] = path.split("/").map(decode);
  return { project, view: view || "overview", item, params: Object.fromEntries(new URLSearchParams(search)) };
}

export const address = new Store(read());
export const readAddress = () => address.set(read());

/**
 * @param {string} view
 * @param {string} [item]
 * @param {Params} [params]
 */
export function href(view, item = "", params = {}, project = address.value.project) {
  const path = [project, view, ...(item ? [item] : [])].map(encodeURIComponent).join("/");
  return `#/${path}${query(params)}`;
}

/** @param {Params} params  The same view, with these changed. */
export function here(params, item = address.value.item) {
  return href(address.value.view, item, { ...address.value.params, ...params });
}

/** @param {string} target */
export function go(target) {
  location.hash = target;
}

/** @param {string} target  It leaves no step in the browser's history. */
export function replace(target) {
  history.replaceState(null, "", target);
  readAddress();
}

/** @param {Pick<Name, "name" | "kind"> & { members?: Counts | null }} name */
export function hrefOfName({ name, kind, members }) {
  const view = kind === "job" ? "jobs" : "names";
  return members ? href(view, "", { dataset: name }) : href(view, name);
}
