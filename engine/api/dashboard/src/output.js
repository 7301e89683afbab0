// A program's output, in colour. It shows the end, unless its reader has scrolled up or selected some of it.

import { styledRuns } from "./ansi.js";
import { hasSelection, html, useEffect, useLayoutEffect, useMemo, useRedraw, useRef } from "./ui.js";

/** @param {{ text: string, label: string }} props */
export function Output({ text, label }) {
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  const isAtEnd = useRef(true);
  const shown = useRef(text);
  const redraw = useRedraw();
  if (!hasSelection(element.current)) shown.current = text;
  const isBehind = shown.current !== text;

  useEffect(() => {
    if (isBehind) document.addEventListener("selectionchange", redraw);
    return () => document.removeEventListener("selectionchange", redraw);
  }, [isBehind]);
  const toEnd = () => isAtEnd.current && element.current?.scrollTo(0, element.current.scrollHeight);
  useLayoutEffect(() => void toEnd(), [shown.current]);
  useEffect(() => {
    // Lines wrap anew at another width, and a folded step has no height until it is opened.
    const observer = new ResizeObserver(toEnd);
    if (element.current) observer.observe(element.current);
    return () => observer.disconnect();
  }, []);

  /** @param {{ currentTarget: HTMLElement }} event */
  const noteScroll = ({ currentTarget: { scrollTop, clientHeight, scrollHeight } }) => {
    isAtEnd.current = scrollTop + clientHeight >= scrollHeight - 8;
  };
  const runs = useMemo(
    () => styledRuns(shown.current).map((run) => html`<span style=${run.style}>${run.text}</span>`),
    [shown.current],
  );
  return html`<pre class="output" ref=${element} tabindex="0" role="group" aria-label=${label} onScroll=${noteScroll}>${runs}</pre>`;
}
