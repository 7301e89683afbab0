// The graph of names, and the plots of latency.

import { faint, html, inTreeOrder, svg } from "./elements.js";

const MOST_NODES = 200;
const NODE = { width: 132, height: 42, across: 164, down: 52 };
const PLOT = { width: 250, height: 130, left: 52, top: 8, bottom: 110 };

export function graph(names) {
  if (names.length === 0) return [faint("Nothing has been applied in this project.")];
  const ordered = inTreeOrder(names, (name) => name.name, (name) => name.from).slice(0, MOST_NODES);
  const places = new Map();
  let row = -1;
  const shapes = ordered.flatMap(({ item, depth }, index) => {
    // A first child goes beside its parent.
    if (index === 0 || ordered[index - 1].depth >= depth) row += 1;
    const [x, y] = [1 + depth * NODE.across, 1 + row * NODE.down];
    places.set(item.name, { x, y });
    const shown = item.name.length > 16 ? `${item.name.slice(0, 15)}…` : item.name;
    const node = svg("g", { class: `state ${item.status}`, transform: `translate(${x} ${y})` },
      svg("title", {}, item.name),
      svg("rect", { width: NODE.width, height: NODE.height, rx: 6 }),
      svg("text", { x: 10, y: 18 }, shown),
      svg("text", { x: 10, y: 33, class: "small" }, `${item.kind} · ${item.status}`));
    const parent = depth > 0 && places.get(item.from);
    if (!parent) return [node];
    const [start, middle] = [parent.x + NODE.width, NODE.height / 2];
    return [svg("path", { d: `M${start} ${parent.y + middle}H${(start + x) / 2}V${y + middle}H${x}` }), node];
  });
  const width = Math.max(...ordered.map(({ depth }) => depth)) * NODE.across + NODE.width + 2;
  const more = names.length - ordered.length;
  return [svg("svg", { width, height: (row + 1) * NODE.down }, shapes), more > 0 ? faint(`and ${more} more`) : ""];
}

const duration = (millis) => (millis < 1000 ? `${millis.toFixed(millis < 10 ? 1 : 0)} ms` : `${(millis / 1000).toFixed(1)} s`);

function plot(phase, samples) {
  const sorted = samples.map((sample) => sample.millis).sort((a, b) => a - b);
  const [median, most] = [sorted[(sorted.length - 1) >> 1], Math.max(sorted.at(-1), 0.1)];
  const x = (index) => PLOT.left + 6 + ((index + 0.5) / samples.length) * (PLOT.width - PLOT.left - 12);
  const y = (millis) => PLOT.bottom - (millis / most) * (PLOT.bottom - PLOT.top);
  const label = (millis, text) => svg("text", { x: PLOT.left - 6, y: y(millis) + 4, class: "small", "text-anchor": "end" }, text);
  return html("div", {},
    html("p", {}, html("b", {}, phase), html("span", { class: "faint" }, ` median ${duration(median)}`)),
    svg("svg", { width: PLOT.width, height: PLOT.height, role: "img", "aria-label": `The time of each ${phase}` },
      svg("path", { d: `M${PLOT.left} ${PLOT.top}V${PLOT.bottom}H${PLOT.width}` }),
      label(most, duration(most)),
      label(0, "0"),
      svg("text", { x: PLOT.left, y: PLOT.height - 4, class: "small" }, `the last ${samples.length}, oldest first`),
      samples.map((sample, index) => svg("circle", { cx: x(index), cy: y(sample.millis), r: 3 }))));
}

export function latency(samples) {
  if (samples.length === 0) return [faint("No sandbox has started yet.")];
  const phases = [...Map.groupBy(samples, (sample) => sample.phase)];
  return [html("div", { class: "plots" }, phases.map(([phase, own]) => plot(phase, own)))];
}
