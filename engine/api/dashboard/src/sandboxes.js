// The list of sandboxes, filtered, sorted and paged by the server, with the chosen one beside it.

import { address, here, href, query } from "./address.js";
import { request } from "./api.js";
import { count, mebibytes } from "./format.js";
import { useLive, useQuery } from "./live.js";
import { Bar, Choices, Empty, Filter, PAGE, Pager, Problem, Search, Since, Sort, State, Until, offset } from "./parts.js";
import { SandboxPanel, Tags, isFork } from "./sandbox.js";
import { Table } from "./table.js";
import { html } from "./ui.js";

const MEASURE_MS = 15_000;
const ORDERS = [["", "Newest first"], ["oldest", "Oldest first"], ["ending", "Ending soonest"], ["source", "By source"], ["cpu", "Most CPU"], ["memory", "Most memory"]];

/** @param {Sandbox} sandbox */
const hrefOf = (sandbox) => here({ service: "" }, sandbox.id);

/** @type {(share: number, text: string) => Content} */
const meter = (share, text) => html`<span class="meter">
  <${Bar} parts=${[[share > 0.9 ? "warn" : "busy", Math.min(share, 1)]]} total=${1} /><span>${text}</span>
</span>`;

/** @param {Sandbox} sandbox */
function source(sandbox) {
  const { job, index, source: from } = sandbox;
  if (job) return html`${job} <span class="faint">child #${index}</span>`;
  return isFork(sandbox) ? html`<span class="faint">fork of</span> <code title=${from}>${from.slice(0, 8)}</code>` : from;
}

/** @type {Parameters<typeof Table<Sandbox>>[0]["columns"]} */
const COLUMNS = [
  {
    title: "Sandbox", width: "192px",
    cell: (it) => html`<a href=${hrefOf(it)}><code>${it.id}</code></a><div class="instead">${source(it)} <${Tags} sandbox=${it} /></div>`,
  },
  { title: "State", width: "124px", cell: ({ state }) => html`<${State} state=${state} />` },
  { title: "From, labels and limits", kind: "extra", cell: (it) => html`${source(it)} <${Tags} sandbox=${it} />` },
  { title: "CPU", kind: "spare", width: "8em", cell: ({ usage }) => usage && meter(usage.cpu_percent / 100, `${Math.round(usage.cpu_percent)}%`) },
  { title: "Memory", kind: "spare", width: "9.5em", cell: ({ usage, memory_mib: limit }) => usage && meter(usage.memory_mib / limit, mebibytes(usage.memory_mib)) },
  { title: "Age", kind: "extra number faint", width: "104px", cell: (it) => html`<${Since} at=${it.started_at} suffix="" />` },
  { title: "Ends", kind: "spare number faint", width: "128px", cell: (it) => it.ends_at && html`<${Until} at=${it.ends_at} />` },
];

/** @param {{ overview?: Overview }} props */
export function Sandboxes({ overview }) {
  const { item, params } = address.value;
  const { search, state, source: from, sort } = params;
  const path = `/aenv/v1/sandboxes${query({ search, state, source: from, sort: sort || "newest", offset: offset(), limit: PAGE })}`;
  const { data, scope, error } = useLive(path, ["sandboxes"], async (signal) => {
    const response = await request(path, { signal });
    return { total: Number(response.headers.get("X-Total-Count")), rows: /** @type {Sandbox[]} */ (await response.json()) };
  });
  const ids = data?.rows.filter((it) => it.state === "running").map((it) => it.id).sort().join();
  /** @type {{ data?: Record<string, Usage> }} */
  const { data: usages } = useQuery(ids ? `/aenv/v1/usage?ids=${ids}` : null, [], MEASURE_MS);
  const rows = data?.rows.map((it) => ({ ...it, usage: it.state === "running" ? (usages?.[it.id] ?? it.usage) : undefined }));

  const { running = 0, children = 0, paused = 0, stopped = 0 } = overview ?? {};
  const states = [
    ["", "all", running + children + paused + stopped],
    ["running", "running", running + children],
    ["paused", "paused", paused],
    ["stopped", "stopped", stopped],
    ["deleted", "lately deleted"],
  ];
  const isFiltered = search || state || from || offset();
  const nothing = isFiltered
    ? html`No sandbox matches. <a href=${href("sandboxes", item)}>Show all</a>`
    : html`This project has no sandbox. <code>aenv fork NAME</code> starts some.`;
  return html`<div class="split alone ${item ? "open" : ""}">
    <div>
      <div class="toolbar">
        <h1>Sandboxes</h1>
        <${Search} label="Search ids, sources and labels" />
        <${Sort} choices=${ORDERS} />
      </div>
      <div class="toolbar">
        <${Choices} param="state" label="State" choices=${states} />
        <${Filter} param="source" label="from" />
        ${data && (search || from) && html`<span class="faint end">${count(data.total, "match", "matches")}</span>`}
      </div>
      <${Problem} text=${error} />
      ${data && html`<section class="card flush" id="sandboxes">
        ${rows?.length
          ? html`<${Table} label="Sandboxes" rows=${rows} scope=${scope} columns=${COLUMNS} chosen=${item}
              keyOf=${(/** @type {Sandbox} */ it) => it.id} hrefOf=${hrefOf} />`
          : html`<${Empty}>${nothing}<//>`}
        <${Pager} total=${data.total} />
      </section>`}
    </div>
    ${item && html`<${SandboxPanel} key=${item} id=${item} />`}
  </div>`;
}
