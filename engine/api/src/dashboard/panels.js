// The pools, the tree of sandboxes, and one sandbox's logs.

import { faint, html, inTreeOrder, state } from "./elements.js";

const MOST_ROWS = 1000;

export function pools(all) {
  if (all.length === 0) return [faint("This project has no pool.")];
  return all.map((pool) =>
    html("div", { class: "pool" },
      html("p", {}, html("b", {}, pool.name), html("span", { class: "faint" },
        ` ${pool.ready} of ${pool.warm} warm · ${pool.claimed}${pool.max === null ? "" : ` of ${pool.max}`} out`)),
      html("progress", { value: pool.ready, max: Math.max(pool.warm, 1), "aria-label": "Warm sandboxes" }),
      pool.error && html("p", { class: "error" }, pool.error)));
}

export function sandboxes([all, chosen]) {
  if (all.length === 0) return [faint("This project has no sandbox.")];
  const ordered = inTreeOrder(all, (sandbox) => sandbox.id, (sandbox) => sandbox.source).slice(0, MOST_ROWS);
  const row = ({ item, depth }) => {
    const labels = Object.entries(item.labels).map(([key, value]) => `${key}=${value}`);
    const cells = [
      [depth > 0 ? `${"  ".repeat(depth - 1)}└ ` : "", html("button", { value: item.id, "aria-pressed": item.id === chosen }, item.id)],
      state(item.state),
      depth > 0 ? `fork ${item.index}` : item.source,
      new Date(item.started_at).toLocaleTimeString(),
      item.cause ?? labels.join(" "),
    ];
    return html("tr", { "data-id": item.id, "data-depth": depth }, cells.map((cell) => html("td", {}, cell)));
  };
  const head = html("tr", {}, ["Id", "State", "From", "Started", "Labels"].map((title) => html("th", {}, title)));
  const more = all.length - ordered.length;
  return [html("table", {}, head, ordered.map(row)), more > 0 ? faint(`and ${more} more`) : ""];
}

export function logs(shown) {
  if (!shown) return [faint("Choose a sandbox.")];
  const event = ({ at, state: name, cause }) =>
    html("p", {}, html("span", { class: "faint" }, `${new Date(at).toLocaleTimeString()} `), state(name), cause && `: ${cause}`);
  const command = ({ pid, status, output }) => [html("h3", {}, `Process ${pid}, ${status}`), html("pre", {}, output)];
  return [html("p", {}, html("b", {}, shown.id)), ...shown.events.map(event), ...shown.commands.flatMap(command)];
}
