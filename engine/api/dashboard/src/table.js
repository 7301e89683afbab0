// A table whose rows stand still while someone is aiming at one, has selected text in it, or is in it by keyboard.

import { go } from "./address.js";
import { hasSelection, html, useEffect, useRedraw, useRef } from "./ui.js";

const AIMING_MS = 2000;
const MOST_ROWS = 200;
let pointerMovedAt = 0;
addEventListener("pointermove", () => (pointerMovedAt = Date.now()), { passive: true });

/** @param {HTMLElement | null} element */
function isInUse(element) {
  if (!element) return false;
  const isAimedAt = element.matches(":hover") && Date.now() - pointerMovedAt < AIMING_MS;
  return isAimedAt || element.matches(":active, :has(:focus-visible)") || hasSelection(element);
}

/**
 * While the element is in use, rows keep their places and still change. New ones come last, and none leaves.
 * @template T
 * @param {{ current: HTMLElement | null }} element
 * @param {T[]} rows
 * @param {(row: T) => string | number} keyOf
 * @param {string | undefined} scope  Another one is another list.
 * @returns {{ row: T, isGone: boolean }[]}
 */
export function useSteady(element, rows, keyOf, scope) {
  const last = useRef({ scope, shown: /** @type {T[]} */ ([]) });
  const redraw = useRedraw();
  const fresh = new Map(rows.map((row) => [keyOf(row), row]));
  const isHeld = last.current.scope === scope && isInUse(element.current);
  const held = isHeld ? last.current.shown.map((row) => /** @type {const} */ ([keyOf(row), row])) : [];
  const shown = [...new Map([...held, ...fresh]).values()].slice(0, MOST_ROWS);
  last.current = { scope, shown };

  const differs = shown.length !== rows.length || shown.some((row, index) => row !== rows[index]);
  useEffect(() => {
    const timer = differs ? setInterval(() => isInUse(element.current) || redraw(), 300) : undefined;
    return () => clearInterval(timer);
  }, [differs]);
  return shown.map((row) => ({ row, isGone: !fresh.has(keyOf(row)) }));
}

/** @param {KeyboardEvent} event */
function moveFocus(event) {
  const row = event.target instanceof Element ? event.target.closest("tr") : null;
  const next = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.querySelector("a")?.focus();
}

/**
 * @template T
 * @param {{
 *   label: string, rows: T[], scope?: string, chosen?: string | number,
 *   columns: { title: string, kind?: string, width?: string, cell: (row: T) => Content }[],
 *   keyOf: (row: T) => string | number, hrefOf?: (row: T) => string,
 * }} props  A column of the kind `extra` is left out where there is little room.
 */
export function Table({ label, rows, scope, chosen, columns, keyOf, hrefOf }) {
  const body = useRef(/** @type {HTMLElement | null} */ (null));
  /** @type {(row: T) => (event: MouseEvent) => void} */
  const open = (row) => (event) => {
    const isOnLink = event.target instanceof Element && event.target.closest("a, button");
    if (hrefOf && !isOnLink && !hasSelection(body.current)) go(hrefOf(row));
  };
  return html`<div class="table"><table aria-label=${label} class=${hrefOf ? "linked" : ""}>
    <thead><tr>${columns.map(({ title, kind, width }) => html`<th class=${kind} style=${{ width }}>${title}</th>`)}</tr></thead>
    <tbody ref=${body} onKeyDown=${moveFocus}>
      ${useSteady(body, rows, keyOf, scope).map(({ row, isGone }) => html`
        <tr key=${keyOf(row)} data-key=${keyOf(row)} class=${isGone ? "gone" : ""} aria-current=${keyOf(row) === chosen} onClick=${open(row)}>
          ${columns.map(({ kind, cell }) => html`<td class=${kind}>${cell(row)}</td>`)}
        </tr>`)}
    </tbody>
  </table></div>`;
}
