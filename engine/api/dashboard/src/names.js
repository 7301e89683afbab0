// Lists of names, with each dataset folded into one row.

import { address, href, hrefOfName, query } from "./address.js";
import { count, number } from "./format.js";
import { useQuery } from "./live.js";
import { Bar, Choices, Empty, Filter, PAGE, Pager, Problem, Progress, Search, Since, Sort, WorkState, offset, toneOfWork } from "./parts.js";
import { Table } from "./table.js";
import { html } from "./ui.js";

const STATES = ["failed", "running", "building", "waiting", "cancelled", "skipped", "ready", "lazy"];
const DEEPEST = 6;

/** @param {Counts} counts */
const sum = (counts) => Object.values(counts).reduce((total, amount) => total + amount, 0);

/** @param {Name} name */
function title(name) {
  const depth = Math.min(name.depth, DEEPEST);
  return html`<span class="name ${depth ? "branch" : ""}" style=${{ marginLeft: `${depth}em` }}>
    <a href=${hrefOfName(name)}>${name.name}</a>
    ${name.members && html` <span class="tag">${count(sum(name.members), name.kind)}</span>`}
  </span>`;
}

/** @param {Name} name */
function details({ members, scores, note, state }) {
  const states = STATES.flatMap((it) => (members?.[it] ? [/** @type {const} */ ([it, members[it]])] : []));
  const isNoteNews = note && !(scores && state === "running");
  return html`
    ${members && html`<span class="progress">
      <${Bar} parts=${states.map(([it, amount]) => [toneOfWork(it), amount])} total=${sum(members)} />
      ${" "}${states.map(([it, amount]) => `${number(amount)} ${it}`).join(" · ")}
    </span>`}
    ${scores && html`<${Progress} scores=${scores} />`}
    ${isNoteNews && html`<span class="note ${state === "failed" ? "bad" : "brief"}" title=${note}>${note}</span>`}`;
}

/** @typedef {Parameters<typeof Table<Name>>[0]["columns"]} Columns */

/** @type {Columns} */
const BRIEF = [
  { title: "Name", cell: (name) => html`${title(name)}<div class="instead">${details(name)}</div>` },
  { title: "State", width: "104px", cell: ({ state }) => html`<${WorkState} state=${state} />` },
  { title: "Details", kind: "extra", width: "50%", cell: details },
];

/** @type {Columns} */
const FULL = [
  BRIEF[0],
  { title: "Kind", kind: "extra faint", width: "6.5em", cell: ({ kind }) => kind },
  BRIEF[1],
  { ...BRIEF[2], width: "32%" },
  { title: "From", kind: "spare faint", width: "14%", cell: ({ from }) => from },
  { title: "Changed", kind: "extra number faint", width: "140px", cell: (name) => html`<${Since} at=${name.updated_at} />` },
];

/** @param {Name} name */
const keyOf = ({ name }) => name;

/** @param {{ label: string, rows: Name[], empty: string }} props */
export function BriefNames({ label, rows, empty }) {
  if (rows.length === 0) return html`<${Empty}>${empty}<//>`;
  return html`<${Table} label=${label} rows=${rows} columns=${BRIEF} keyOf=${keyOf} hrefOf=${hrefOfName} />`;
}

/** @param {{ onlyJobs: boolean }} props */
export function Names({ onlyJobs }) {
  const { search, state, dataset, from, sort, kind } = address.value.params;
  const newest = onlyJobs ? sort !== "name" : sort === "newest";
  const choice = { search, state, dataset, from, newest, kind: onlyJobs ? "job" : kind, offset: offset(), limit: PAGE };
  /** @type {{ data?: NamePage, scope?: string, error?: string }} */
  const { data, scope, error } = useQuery(`/aenv/v1/catalog${query(choice)}`, ["names", "builds", "sandboxes"]);

  const counts = data?.counts ?? {};
  const states = STATES.filter((it) => counts[it] || it === state).map((it) => [it, it, counts[it] ?? 0]);
  const orders = onlyJobs ? [["", "Newest first"], ["name", "By name"]] : [["", "By name"], ["newest", "Newest first"]];
  const noun = onlyJobs ? "job" : "name";
  const nothing = search || state || dataset || from || kind || offset()
    ? html`No ${noun} matches. <a href=${href(`${noun}s`)}>Show all</a>`
    : html`This project has no ${noun} yet. <code>aenv apply</code> makes what a file declares.`;
  return html`
    <div class="toolbar">
      <h1>${onlyJobs ? "Jobs" : "Names"}</h1>
      <${Search} label="Search ${noun}s" />
      <${Sort} choices=${orders} />
    </div>
    <div class="toolbar">
      <${Choices} param="state" label="State" choices=${[["", "all", sum(counts)], ...states]} />
      <${Filter} param="dataset" label="dataset" />
      <${Filter} param="from" label="from" />
      <${Filter} param="kind" label="kind" />
      ${state?.includes(",") && html`<${Filter} param="state" label="state" />`}
    </div>
    <${Problem} text=${error} />
    ${data && html`<section class="card flush" id="names">
      ${data.rows.length
        ? html`<${Table} label="${noun}s" rows=${data.rows} scope=${scope} columns=${FULL} keyOf=${keyOf} hrefOf=${hrefOfName} />`
        : html`<${Empty}>${nothing}<//>`}
      <${Pager} total=${data.total} />
    </section>`}`;
}
