// Lines and dots on two axes, drawn by uPlot. The legend has the values under the pointer, or else the latest.

import uPlot from "../vendor/uplot.js";
import { timeOfDay } from "./format.js";
import { Store, html, useLayoutEffect, useRef, useState } from "./ui.js";

const scheme = matchMedia("(prefers-color-scheme: dark)");
const isDark = new Store(scheme.matches);
scheme.addEventListener("change", () => isDark.set(scheme.matches));

/**
 * @typedef {{ label: string, points: Point[], colour: string, shape?: "steps" | "dots" | "line" | "marked" }} Line
 * @typedef {{
 *   label: string, lines: Line[], format: (value: number) => string, from: number, to: number,
 *   height?: number, top?: number, isWhole?: boolean, namesOfX?: string[],
 * }} Props  `top` is the least that the upper edge stands for. Without `namesOfX`, x is a time and y starts at zero.
 */

/**
 * A canvas cannot read the stylesheet's variables.
 * @param {HTMLElement} element
 * @param {string} name
 */
function resolve(element, name) {
  element.style.color = `var(--${name})`;
  return getComputedStyle(element).color;
}

/**
 * @param {HTMLElement} element
 * @param {{ current: Props }} latest
 * @param {(x: number | null) => void} point
 * @returns {import("uplot").Options}
 */
function options(element, latest, point) {
  const { lines, height = 150, isWhole, namesOfX } = latest.current;
  const grid = { stroke: resolve(element, "line"), width: 1 };
  const axis = { stroke: resolve(element, "faint"), font: "11px system-ui, sans-serif", ticks: { show: false }, gap: 4 };
  const whole = [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
  /** @param {number} x */
  const nameOfX = (x) => latest.current.namesOfX?.[x] ?? "";
  /** @param {Line} line */
  const series = ({ colour, shape = "line" }) => {
    const stroke = resolve(element, colour);
    const paths = { steps: uPlot.paths.stepped?.({ align: 1 }), dots: () => null, line: undefined, marked: undefined }[shape];
    const fill = shape === "steps" || shape === "line" ? stroke.replace("rgb(", "rgba(").replace(")", ", 0.08)") : undefined;
    const points = { show: shape === "dots" || shape === "marked", size: 6, fill: stroke };
    return { stroke, fill, width: 1.75, spanGaps: true, points, ...(paths && { paths }) };
  };
  return {
    width: element.clientWidth,
    height,
    ms: 1,
    padding: [8, 26, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    hooks: { setCursor: [({ cursor: { idx }, data }) => point(typeof idx === "number" ? data[0][idx] : null)] },
    scales: {
      x: { time: !namesOfX, range: () => [latest.current.from, latest.current.to] },
      y: namesOfX ? {} : { range: (_plot, _low, high) => [0, Math.max(high * 1.1 || 0, latest.current.top ?? 1)] },
    },
    axes: [
      {
        ...axis, size: 24, space: 80, grid: { show: false }, ...(namesOfX && { incrs: whole }),
        values: (_plot, splits) => splits.map(namesOfX ? nameOfX : timeOfDay),
      },
      {
        ...axis, size: 58, space: 28, grid, ...(isWhole && { incrs: whole }),
        values: (_plot, splits) => splits.map((value) => (value ? latest.current.format(value) : "0")),
      },
    ],
    series: [{}, ...lines.map(series)],
  };
}

/** @param {Props} props  A level holds until its next point, so it is drawn on to both edges. */
function aligned({ lines, from, to }) {
  const tables = lines.map(({ points, shape }) => {
    const inside = points.filter(([x]) => x > from && x < to);
    const [before, last] = [points.findLast(([x]) => x <= from), points.at(-1)];
    const all = shape === "steps" && last ? [...(before ? [[from, before[1]]] : []), ...inside, [to, last[1]]] : inside;
    return /** @type {import("uplot").AlignedData} */ ([all.map(([x]) => x), all.map(([, y]) => y)]);
  });
  return tables.length ? uPlot.join(tables) : /** @type {import("uplot").AlignedData} */ ([[]]);
}

/** @param {Props} props */
export function Plot(props) {
  const { label, lines, format, namesOfX } = props;
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  const plot = useRef(/** @type {uPlot | null} */ (null));
  const latest = useRef(props);
  const [pointed, setPointed] = useState(/** @type {number | null} */ (null));
  latest.current = props;

  useLayoutEffect(() => {
    const host = /** @type {HTMLElement} */ (element.current);
    const made = new uPlot(options(host, latest, setPointed), aligned(props), host);
    const observer = new ResizeObserver(() => made.setSize({ width: host.clientWidth, height: made.height }));
    observer.observe(host);
    plot.current = made;
    return () => {
      observer.disconnect();
      made.destroy();
    };
  }, [isDark.use(), lines.map((line) => line.label).join("\n")]);
  useLayoutEffect(() => plot.current?.setData(aligned(props)), [lines, props.from, props.to]);

  /** @param {Line} line */
  const entry = ({ label: name, points, colour }) => {
    const value = points.findLast(([x]) => pointed === null || x <= pointed)?.[1];
    return html`<li key=${name}><i style=${{ background: `var(--${colour})` }} />${name} <b>${value === undefined ? "–" : format(value)}</b></li>`;
  };
  return html`<figure class="plot">
    <div ref=${element} role="img" aria-label=${label} />
    <ul class="legend">
      ${lines.map(entry)}
      ${pointed !== null && html`<li class="when">${namesOfX ? namesOfX[pointed] : timeOfDay(pointed)}</li>`}
    </ul>
  </figure>`;
}
