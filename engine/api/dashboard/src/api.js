// Calls on the API, with the viewer's key. The key is kept for this tab alone, so that a reload does not ask again.

import { address } from "./address.js";
import { Store } from "./ui.js";

const KEY = "aenv-key";

/**
 * A browser may forbid storage, and then the key lasts until a reload.
 * @param {(storage: Storage) => string | null | void} use
 */
function stored(use) {
  try {
    return use(sessionStorage) ?? "";
  } catch {
    return "";
  }
}

export const key = new Store(stored((storage) => storage.getItem(KEY)));

/** @param {string} value  Empty forgets it. */
export function setKey(value) {
  stored((storage) => (value ? storage.setItem(KEY, value) : storage.removeItem(KEY)));
  // A header takes nothing else, and no valid key has anything else.
  key.set(value.replace(/[^ -~]/g, "?"));
}

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {unknown} error */
export const explain = (error) => (error instanceof Refusal ? error.message : "The server does not answer.");

/**
 * A path in which each value stays one segment.
 * @param {TemplateStringsArray} parts
 * @param {(string | number)[]} values
 */
export const route = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/**
 * @param {string} path
 * @param {RequestInit & { headers?: Record<string, string> }} [options]
 */
export async function request(path, options = {}) {
  const { project } = address.value;
  const headers = { "X-API-Key": key.value, ...(project && { "Aenv-Project": encodeURI(project) }), ...options.headers };
  // Relative, so that a proxy may serve all of aenv under a path.
  const response = await fetch(`..${path}`, { cache: "no-store", ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, body.message ?? `The server answered ${response.status}.`);
}

/**
 * @param {string} path
 * @param {AbortSignal} [signal]
 */
export const get = async (path, signal) => (await request(path, { signal })).json();

/**
 * @param {string} path
 * @param {object} [body]
 */
export const post = (path, body = {}) => request(path, { method: "POST", body: JSON.stringify(body) });
