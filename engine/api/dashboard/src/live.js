// The server says what has changed, and each part of the page then asks again for what it shows.

import { query } from "./address.js";
import { Refusal, explain, get, request } from "./api.js";
import { Store, afterClick, useEffect, useLayoutEffect, useState } from "./ui.js";

/** The server sends something every three seconds at least. */
const SILENCE_MS = 6000;
const RETRY_MS = 1000;
const ANSWER_MS = 30_000;

/** When the server was last heard, if that was too long ago. */
export const silentSince = new Store(/** @type {number | null} */ (null));

/** @type {Set<(changed: Topic[] | "all") => void>} */
const listeners = new Set();

/**
 * Follows the changes until `signal` ends it. A hidden tab lets go of its connection, as a browser has only six.
 * @param {Params} interest
 * @param {AbortSignal} signal
 * @param {(refusal: Refusal | null) => void} report
 */
async function follow(interest, signal, report) {
  let heardAt = silentSince.value ?? Date.now();
  let awaitedSince = Date.now();
  let attempt = new AbortController();
  const watchdog = setInterval(() => {
    if (document.hidden) {
      attempt.abort();
      awaitedSince = Date.now();
    } else if (Date.now() - awaitedSince > SILENCE_MS) {
      silentSince.set(heardAt);
      attempt.abort();
      awaitedSince = Date.now();
    }
  }, 500);
  signal.addEventListener("abort", () => clearInterval(watchdog));

  while (!signal.aborted) {
    attempt = new AbortController();
    try {
      const either = AbortSignal.any([signal, attempt.signal]);
      const response = document.hidden ? null : await request(`/aenv/v1/changes${query(interest)}`, { signal: either });
      let isFirst = true;
      for await (const event of response ? events(response) : []) {
        heardAt = awaitedSince = Date.now();
        silentSince.set(null);
        if (isFirst) report(null);
        const changed = isFirst ? "all" : event.startsWith("data:") && JSON.parse(event.slice(5)).changed;
        if (changed) listeners.forEach((listener) => listener(changed));
        isFirst = false;
      }
    } catch (error) {
      if (error instanceof Refusal && error.status < 500) {
        clearInterval(watchdog);
        return report(error);
      }
    }
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

/** @param {Response} response */
async function* events(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
    const whole = (rest + chunk.value).split("\n\n");
    rest = whole.pop() ?? "";
    yield* whole;
  }
}

/**
 * Nothing is to be asked for before `isOpen`, or a change could be missed.
 * @param {Params} interest
 */
export function useChanges(interest) {
  const [state, setState] = useState({ isOpen: false, refusal: /** @type {Refusal | null} */ (null) });
  useLayoutEffect(() => {
    const following = new AbortController();
    follow(interest, following.signal, (refusal) => setState({ isOpen: !refusal, refusal }));
    return () => following.abort();
  }, [query(interest)]);
  useEffect(() => () => silentSince.set(null), []);
  return state;
}

/**
 * What `load` gives, kept up to date. When `scope` changes, the old data stays until the new has come.
 * @template T
 * @param {string | null} scope  Null loads nothing.
 * @param {Topic[]} topics
 * @param {(signal: AbortSignal, previous: T | undefined) => Promise<T>} load
 * @param {number} [everyMs]  For measurements, which change without anything happening.
 * @returns {{ data?: T, scope?: string, error?: string }}
 */
export function useLive(scope, topics, load, everyMs) {
  const [state, setState] = useState(/** @type {{ data?: T, scope?: string, error?: string }} */ ({}));
  useLayoutEffect(() => {
    if (scope === null) return undefined;
    const ended = new AbortController();
    /** @type {T | undefined} */
    let data;
    let [isLoading, isOutdated] = [false, false];
    const refresh = async () => {
      isOutdated = true;
      if (isLoading) return;
      isLoading = true;
      while (isOutdated && !ended.signal.aborted) {
        isOutdated = false;
        try {
          data = await load(AbortSignal.any([ended.signal, AbortSignal.timeout(ANSWER_MS)]), data);
          await afterClick();
          if (!ended.signal.aborted) setState({ data, scope });
        } catch (error) {
          if (error instanceof Refusal && error.status === 404) data = undefined;
          if (!ended.signal.aborted) setState({ data, scope, error: explain(error) });
          if (!(error instanceof Refusal) || error.status >= 500) setTimeout(refresh, 3 * RETRY_MS);
        }
      }
      isLoading = false;
    };
    /** @param {Topic[] | "all"} changed */
    const listener = (changed) => (changed === "all" || topics.some((it) => changed.includes(it))) && refresh();
    listeners.add(listener);
    const timer = everyMs && setInterval(() => document.hidden || refresh(), everyMs);
    refresh();
    return () => {
      ended.abort();
      listeners.delete(listener);
      clearInterval(timer);
    };
  }, [scope]);
  return state;
}

/**
 * @template T
 * @param {string | null} path
 * @param {Topic[]} topics
 * @param {number} [everyMs]
 * @returns {{ data?: T, scope?: string, error?: string }}
 */
export const useQuery = (path, topics, everyMs) => useLive(path, topics, (signal) => get(path ?? "", signal), everyMs);
