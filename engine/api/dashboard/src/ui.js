// Preact, with htm's tagged templates in place of a compiler. A string in a template is always text, never markup.

import { useEffect, useReducer } from "../vendor/hooks.js";
import htm from "../vendor/htm.js";
import { h } from "../vendor/preact.js";

export { useEffect, useLayoutEffect, useMemo, useRef, useState } from "../vendor/hooks.js";
export const html = htm.bind(h);

/** Gives a function that draws the component again. */
export function useRedraw() {
  const [, redraw] = useReducer((/** @type {number} */ count) => count + 1, 0);
  return () => redraw(undefined);
}

/**
 * A value outside any component, which redraws those that use it.
 * @template T
 */
export class Store {
  /** @type {Set<() => void>} */
  #users = new Set();

  /** @param {T} value */
  constructor(value) {
    this.value = value;
  }

  /** @param {T} value */
  set(value) {
    if (Object.is(value, this.value)) return;
    this.value = value;
    this.#users.forEach((redraw) => redraw());
  }

  use() {
    const redraw = useRedraw();
    const drawn = this.value;
    useEffect(() => {
      this.#users.add(redraw);
      if (!Object.is(drawn, this.value)) redraw();
      return () => this.#users.delete(redraw);
    }, []);
    return drawn;
  }
}

const LONGEST_CLICK_MS = 1000;
let click = Promise.resolve();
addEventListener("pointerdown", () => {
  click = new Promise((resolve) => {
    addEventListener("pointerup", () => setTimeout(resolve), { once: true });
    setTimeout(resolve, LONGEST_CLICK_MS);
  });
}, { capture: true });

/** Changes wait for this, as a click is lost if what it is on moves between the press and the release. */
export const afterClick = () => click;

/** The time, to the second. */
export const clock = new Store(Date.now());
setInterval(() => document.hidden || afterClick().then(() => clock.set(Date.now())), 1000);

/** @param {Element | null} element */
export function hasSelection(element) {
  const selection = getSelection();
  return Boolean(element && selection && !selection.isCollapsed && selection.containsNode(element, true));
}
