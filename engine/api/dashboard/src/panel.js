// What was chosen from a list, beside it. It takes the keyboard when it opens, and Escape gives that back.

import { go } from "./address.js";
import { html, useLayoutEffect, useRef } from "./ui.js";

/** @param {{ id: string, label: string, title: Content, back: string, isLoaded: boolean, children: Content }} props */
export function Panel({ id, label, title, back, isLoaded, children }) {
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  useLayoutEffect(() => {
    const [panel, opener] = [element.current, document.activeElement];
    panel?.focus({ preventScroll: true });
    return () => {
      // Where there is little room the list is hidden until the panel has gone.
      if (opener instanceof HTMLElement && panel?.contains(document.activeElement)) {
        queueMicrotask(() => document.activeElement === document.body && opener.focus());
      }
    };
  }, []);
  useLayoutEffect(() => {
    const top = element.current?.getBoundingClientRect().top ?? 0;
    if (isLoaded && (top < 0 || top > innerHeight - 200)) element.current?.scrollIntoView();
  }, [isLoaded]);

  /** @param {KeyboardEvent} event */
  const close = (event) => {
    const isTaken = event.target instanceof Element && event.target.closest("dialog, .screen");
    if (event.key === "Escape" && !isTaken) go(back);
  };
  return html`<aside class="card panel" id=${id} aria-label=${label} tabindex="-1" ref=${element} onKeyDown=${close}>
    <header>${title}<a class="button end" href=${back} aria-label="Close" title="Close (Escape)">✕</a></header>
    ${children}
  </aside>`;
}
