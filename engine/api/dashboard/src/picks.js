// The tree of picks: a column for each round, and a line from each child that was picked to those made from it.

import { address, href } from "./address.js";
import { number, score } from "./format.js";
import { toneOfWork } from "./parts.js";
import { html } from "./ui.js";

const BOX = { width: 148, height: 28, across: 216, down: 36, top: 34 };

/** @type {(column: number, row: number) => { x: number, y: number }} */
const place = (column, row) => ({ x: 2 + column * BOX.across, y: BOX.top + row * BOX.down });

/** @type {(from: { x: number, y: number }, to: { x: number, y: number }) => Content} */
function edge(from, to) {
  const [x, y, endY] = [from.x + BOX.width, from.y + BOX.height / 2, to.y + BOX.height / 2];
  return html`<path d="M${x} ${y}C${(x + to.x) / 2} ${y} ${(x + to.x) / 2} ${endY} ${to.x} ${endY}" />`;
}

/** @param {{ rounds: Round[], current: string }} props */
export function Picks({ rounds, current }) {
  /** @type {Content[]} */
  const edges = [];
  /** @type {Content[]} */
  const boxes = [];
  /** The rows of the round before, by index. */
  let before = new Map();
  let mostRows = 1;
  /** @type {(to: string, at: { x: number, y: number }, kind: string, left: string, right: string, label: string) => unknown} */
  const addBox = (to, { x, y }, kind, left, right, label) => boxes.push(html`
    <a key=${to} class="box ${kind}" href=${to} title=${label} style=${{ left: x + "px", top: y + "px", width: BOX.width + "px", height: BOX.height + "px" }}>
      <span>${left}</span> <b>${right}</b>
    </a>`);

  rounds.forEach(({ job, children, scores }, column) => {
    const rowOfParent = (/** @type {Child} */ child) => before.get(child.parent) ?? 0;
    const ordered = children.toSorted((a, b) => rowOfParent(a) - rowOfParent(b));
    const left = place(column, 0).x + "px";
    boxes.push(html`<a key=${job} class="round" href=${href("jobs", job)} title=${job} aria-current=${job === current} style=${{ left, width: BOX.across - 16 + "px" }}>${job}</a>`);
    ordered.forEach((child, row) => {
      const isPicked = child.picked_by.length > 0;
      const isChosen = job === current && String(child.index) === address.value.params.child;
      const kind = `${isPicked ? "picked" : child.status === "ok" ? "" : toneOfWork(child.status)} ${isChosen ? "chosen" : ""}`;
      const label = `Child ${child.index} of ${job}${isPicked ? `, picked by ${child.picked_by.join(", ")}` : ""}`;
      const value = child.score === null ? child.status : score(child.score);
      addBox(href("jobs", job, { child: String(child.index) }), place(column, row), kind, `#${child.index}${isPicked ? " ★" : ""}`, value, label);
      if (before.has(child.parent)) edges.push(edge(place(column - 1, before.get(child.parent)), place(column, row)));
    });
    const hidden = scores.ok + scores.failed + scores.unscored - children.length;
    if (hidden > 0) {
      boxes.push(html`<span key="${job} more" class="more" style=${{ left, top: place(column, ordered.length).y + "px" }}>and ${number(hidden)} more</span>`);
    }
    mostRows = Math.max(mostRows, ordered.length + Number(hidden > 0));
    before = new Map(ordered.map((child, row) => [child.index, row]));
  });

  // What the last round is picked by, such as the snapshot of the winner.
  const winners = rounds[rounds.length - 1].children.filter((child) => child.picked_by.length > 0);
  const pickers = [...new Set(winners.flatMap((child) => child.picked_by))];
  const firstRow = pickers.length === 1 ? before.get(winners[0].index) : 0;
  pickers.forEach((name, index) => {
    const at = place(rounds.length, firstRow + index);
    addBox(href("names", name), at, "picked", name, "", name);
    for (const child of winners.filter((it) => it.picked_by.includes(name))) {
      edges.push(edge(place(rounds.length - 1, before.get(child.index)), at));
    }
  });

  const width = place(rounds.length - Number(pickers.length === 0), 0).x + BOX.across;
  const height = place(0, Math.max(mostRows, pickers.length)).y;
  return html`<div class="picks"><div><svg width=${width} height=${height} aria-hidden="true">${edges}</svg>${boxes}</div></div>`;
}
