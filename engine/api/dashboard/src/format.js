// Numbers and times, as people read them.

const WHOLE = new Intl.NumberFormat("en");
const SHORT = new Intl.NumberFormat("en", { maximumSignificantDigits: 6 });

/** @param {number} value */
export const number = (value) => WHOLE.format(value);

/**
 * @param {number} value
 * @param {string} one
 */
export const count = (value, one, many = `${one}s`) => `${number(value)} ${value === 1 ? one : many}`;

/** @param {number | null | undefined} value */
export function score(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return value.toExponential(2);
  const text = size >= 1e5 ? number(Math.round(value)) : SHORT.format(value);
  // A near miss must not pass for a whole score. What is nearer still comes from arithmetic, as in a mean.
  const isNearMiss = !text.includes(".") && Math.abs(value - Math.round(value)) > size * 1e-12;
  return isNearMiss ? `≈${text}` : text;
}

/** @param {number} millis */
export function duration(millis) {
  if (millis < 1000) return `${Math.round(Math.max(millis, 0))} ms`;
  if (millis < 10_000) return `${(millis / 1000).toFixed(1)} s`;
  return span(millis);
}

/** @param {number} millis  To the second, and in its two largest units. */
export function span(millis) {
  const seconds = Math.max(Math.floor(millis / 1000), 0);
  const [minutes, hours, days] = [60, 3600, 86_400].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes >= 10 ? `${minutes} min` : minutes ? `${minutes} min ${seconds % 60} s` : `${seconds} s`;
}

/** @param {number} value */
export function bytes(value) {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4);
  const scaled = value / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} value */
export const mebibytes = (value) => bytes(value * 2 ** 20);

/** @param {string | number} at */
export const timeOfDay = (at) => new Date(at).toLocaleTimeString([], { hourCycle: "h23" });
