// A program's output as runs of styled text. Colours are kept, and every other escape is dropped.

/* eslint-disable no-control-regex */
const ESCAPE = /\x1b(?:\[([0-?]*)[ -/]*([@-~]|$)|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~]?)/g;
const CONTROL = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]/g;
/* eslint-enable no-control-regex */

/** @typedef {Record<string, string | undefined>} Style */

/** @type {Record<number, Style>} */
const SIMPLE = {
  1: { fontWeight: "bold" },
  2: { opacity: "0.7" },
  3: { fontStyle: "italic" },
  4: { textDecoration: "underline" },
  22: { fontWeight: undefined, opacity: undefined },
  23: { fontStyle: undefined },
  24: { textDecoration: undefined },
  39: { color: undefined },
  49: { background: undefined },
};

/** @param {number} index  In xterm's table of 256. The first sixteen follow the page's theme. */
function indexed(index) {
  if (index < 16) return `var(--ansi-${index % 8})`;
  const level = (/** @type {number} */ step) => (step ? 55 + 40 * step : 0);
  const cube = [36, 6, 1].map((unit) => level(Math.floor((index - 16) / unit) % 6));
  return `rgb(${index < 232 ? cube : Array(3).fill(8 + 10 * (index - 232))})`;
}

/**
 * @param {Style} before
 * @param {string} parameters
 */
function restyle(before, parameters) {
  const codes = parameters.split(/[;:]+/).map(Number);
  let style = { ...before };
  for (let code = codes.shift(); code !== undefined; code = codes.shift()) {
    const [tens, unit] = [Math.floor(code / 10), code % 10];
    if (code === 0) style = {};
    else if (code in SIMPLE) Object.assign(style, SIMPLE[code]);
    else if ([3, 4, 9, 10].includes(tens)) {
      const colour = unit < 8 ? indexed(unit) : codes.shift() === 5 ? indexed(codes.shift() ?? 0) : `rgb(${codes.splice(0, 3)})`;
      // A ground is faint, so that any text on it can be read in either theme.
      Object.assign(style, tens % 3 ? { background: `color-mix(in srgb, ${colour} 25%, transparent)` } : { color: colour });
    }
  }
  return style;
}

/** @param {string} line  Of one that was redrawn, such as a progress bar, only the last drawing. */
const lastDrawing = (line) => line.split("\r").findLast((part) => part.replace(ESCAPE, "")) ?? line.replaceAll("\r", "");

/** @param {string} output */
export function styledRuns(output) {
  const text = output.split("\n").map(lastDrawing).join("\n");
  /** @type {{ text: string, style: Style }[]} */
  const runs = [{ text: "", style: {} }];
  let from = 0;
  for (const match of [...text.matchAll(ESCAPE), null]) {
    const run = runs[runs.length - 1];
    run.text += text.slice(from, match?.index).replace(CONTROL, "");
    from = match ? match.index + match[0].length : from;
    if (match?.[2] === "m") runs.push({ text: "", style: restyle(run.style, match[1]) });
  }
  return runs.filter((run) => run.text);
}
