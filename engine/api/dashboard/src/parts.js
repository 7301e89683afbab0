// The small pieces that every view is made of.

import { address, here, replace } from "./address.js";
import { number, score, span } from "./format.js";
import { clock, html } from "./ui.js";

export const PAGE = 50;

/** @type {Record<string, string[]>} */
const TONES = {
  good: ["ready", "running", "ok"],
  bad: ["failed", "stopped", "lost", "unreachable", "incompatible"],
  warn: ["paused", "cancelled", "skipped", "unscored", "drained", "cordoned", "unready", "leaving"],
  quiet: ["lazy", "waiting", "deleted"],
};

/** @param {string} state */
export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "busy";

/** @param {string} state  Of a name or a child, for which running is not yet good. */
export const toneOfWork = (state) => (state === "running" ? "busy" : toneOf(state));

/** @param {{ state: string, tone?: string }} props */
export const State = ({ state, tone = toneOf(state) }) => html`<span class="state ${tone}">${state}</span>`;

/** @param {{ state: string }} props */
export const WorkState = ({ state }) => html`<${State} state=${state} tone=${toneOfWork(state)} />`;

/** @param {{ at: string, suffix?: string }} props */
export function Since({ at, suffix = " ago" }) {
  const text = span(clock.use() - Date.parse(at)) + suffix;
  return html`<time datetime=${at} title=${new Date(at).toLocaleString()}>${text}</time>`;
}

/** @param {{ at: string }} props */
export function Until({ at }) {
  return html`<time datetime=${at} title=${new Date(at).toLocaleString()}>in ${span(Date.parse(at) - clock.use())}</time>`;
}

/** @param {{ title: string, id?: string, aside?: Content, children: Content }} props */
export const Card = ({ title, id, aside, children }) => html`
  <section class="card" id=${id} aria-label=${title}>
    <header><h2>${title}</h2>${aside}</header>
    ${children}
  </section>`;

/** @param {{ children: Content }} props */
export const Empty = ({ children }) => html`<p class="empty">${children}</p>`;

/** @param {{ text?: string | null }} props */
export const Problem = ({ text }) => (text ? html`<p class="problem" role="alert">${text}</p>` : null);

/** @param {{ label: string, value: Content, detail?: Content, to?: string, tone?: string }} props */
export function Tile({ label, value, detail, to, tone = "" }) {
  return html`<${to ? "a" : "div"} class="tile ${tone}" href=${to}>
    <span class="label">${label}</span><strong>${value}</strong><span class="detail">${detail}</span>
  <//>`;
}

/** @param {{ facts: [string, Content][] }} props  Those without a value are left out. */
export const Facts = ({ facts }) => html`<dl class="facts">
  ${facts.map(([label, value]) => (value ? html`<div key=${label}><dt>${label}</dt><dd>${value}</dd></div>` : null))}
</dl>`;

/** @param {{ parts: [tone: string, amount: number][], total: number }} props  Its numbers are always beside it. */
export const Bar = ({ parts, total }) => html`<span class="bar" aria-hidden="true">
  ${parts.map(([tone, amount]) => amount > 0 && html`<i class=${tone} style=${{ width: `${(100 * amount) / total}%` }} />`)}
</span>`;

/** @param {{ scores: Scores }} props */
export function Progress({ scores: { total, ok, failed, unscored, mean } }) {
  const words = [
    `${number(ok)} of ${number(total)} ok`,
    failed && `${number(failed)} failed`,
    unscored && `${number(unscored)} unscored`,
    mean !== null && `mean ${score(mean)}`,
  ];
  const parts = [["good", ok], ["warn", unscored], ["bad", failed]];
  return html`<span class="progress"><${Bar} parts=${parts} total=${total} /> ${words.filter(Boolean).join(" · ")}</span>`;
}

/** @param {{ label: string }} props  It is the address's `search`. */
export function Search({ label }) {
  /** @param {{ currentTarget: HTMLInputElement }} event */
  const search = (event) => replace(here({ search: event.currentTarget.value, offset: 0 }));
  return html`<input id="search" type="search" aria-label=${label} placeholder="${label}  ( / )" autocomplete="off"
    spellcheck=${false} value=${address.value.params.search ?? ""} onInput=${search} />`;
}

/**
 * Links that set one of the address's parameters. The first is the default, and has no value.
 * @param {{ param: string, label: string, choices: [value: string, text: string, count?: number][] }} props
 */
export function Choices({ param, label, choices }) {
  const chosen = address.value.params[param] ?? "";
  return html`<nav class="choices" aria-label=${label}>
    ${choices.map(([value, text, amount]) => html`
      <a key=${value} href=${here({ [param]: value, offset: 0 })} aria-current=${value === chosen}>
        ${text}${amount !== undefined && html` <span class="amount">${number(amount)}</span>`}
      </a>`)}
  </nav>`;
}

/** @param {{ choices: [value: string, text: string][] }} props  It is the address's `sort`. */
export function Sort({ choices }) {
  /** @param {{ currentTarget: HTMLSelectElement }} event */
  const sort = (event) => replace(here({ sort: event.currentTarget.value, offset: 0 }));
  return html`<select id="sort" aria-label="Order" value=${address.value.params.sort ?? ""} onChange=${sort}>
    ${choices.map(([value, text]) => html`<option value=${value}>${text}</option>`)}
  </select>`;
}

/** @param {{ param: string, label: string }} props  A filter that a link has set, and the way to lift it. */
export function Filter({ param, label }) {
  const value = address.value.params[param];
  if (!value) return null;
  return html`<a class="filter" href=${here({ [param]: "", offset: 0 })} title="Remove this filter">${label} <b>${value}</b> ✕</a>`;
}

export const offset = () => Math.max(Math.floor(Number(address.value.params.offset)) || 0, 0);

/** @param {{ total: number }} props */
export function Pager({ total }) {
  const first = offset();
  if (total <= PAGE && first === 0) return null;
  const previous = Math.max(Math.min(first, total) - PAGE, 0);
  const next = first + PAGE < total ? first + PAGE : first;
  return html`<nav class="pager" aria-label="Pages">
    <span>${number(Math.min(first + 1, total))}–${number(Math.min(first + PAGE, total))} of ${number(total)}</span>
    <a class="button" href=${here({ offset: previous })} aria-disabled=${first === 0}>Previous</a>
    <a class="button" href=${here({ offset: next })} aria-disabled=${next === first}>Next</a>
  </nav>`;
}
