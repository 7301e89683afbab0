// A job: its scores as a distribution and by round, the tree of picks, and its children.

import { address, here, href, query } from "./address.js";
import { route } from "./api.js";
import { ChildPanel } from "./child.js";
import { count, duration, number, score } from "./format.js";
import { useQuery } from "./live.js";
import { Card, Choices, Empty, PAGE, Pager, Problem, Sort, Tile, WorkState, offset } from "./parts.js";
import { Picks } from "./picks.js";
import { Plot } from "./plot.js";
import { Table } from "./table.js";
import { html } from "./ui.js";

/** @param {{ round: Round }} props */
function Distribution({ round: { histogram } }) {
  if (histogram.length === 0) return html`<${Empty}>No child has a score.<//>`;
  const most = Math.max(...histogram.map((bin) => bin.count));
  const [lowest, highest] = [histogram[0].from, histogram[histogram.length - 1].to];
  /** @param {Round["histogram"][number]} bin */
  const describe = (bin) => `${score(bin.from)} to ${score(bin.to)}: ${count(bin.count, "child", "children")}`;
  return html`<figure class="histogram">
    <ol>${histogram.map((bin) => html`
      <li title=${describe(bin)} aria-label=${describe(bin)}>
        <span>${bin.count ? number(bin.count) : ""}</span><i style=${{ height: `${(85 * bin.count) / most}%` }} />
      </li>`)}
    </ol>
    <figcaption>${(lowest === highest ? [lowest] : [lowest, lowest / 2 + highest / 2, highest]).map((it) => html`<span>${score(it)}</span>`)}</figcaption>
  </figure>`;
}

/** @param {{ rounds: Round[] }} props */
function ByRound({ rounds }) {
  /** @type {(label: string, colour: string, of: (round: Round) => number | null) => import("./plot.js").Line} */
  const line = (label, colour, of) => {
    const points = rounds.flatMap((round, index) => (of(round) === null ? [] : [/** @type {Point} */ ([index, of(round)])]));
    return { label, colour, points, shape: "marked" };
  };
  const isLowestBest = rounds.some((round) => round.best === "lowest");
  const lines = [
    line("highest", isLowestBest ? "faint" : "good", (round) => round.scores.highest),
    line("median", "busy", (round) => round.median),
    line("lowest", isLowestBest ? "good" : "faint", (round) => round.scores.lowest),
  ];
  const names = rounds.map(({ job }) => (job.length > 12 ? `…${job.slice(-11)}` : job));
  return html`<${Plot} label="Scores by round" lines=${lines} format=${score} from=${-0.3} to=${rounds.length - 0.7} namesOfX=${names} />`;
}

/** @param {Child} child */
const hrefOf = (child) => here({ child: String(child.index) });

/** @param {Child} child */
const notes = ({ picked_by: pickers, timed_out: timedOut, error }) => html`
  ${timedOut && html`<span class="tag bad">timed out</span> `}
  ${pickers.length > 0 && html`<span class="tag good">picked by ${pickers.join(", ")}</span>`}
  ${error && html`<span class="note bad">${error}</span>`}`;

/** @type {Parameters<typeof Table<Child>>[0]["columns"]} */
const COLUMNS = [
  { title: "Child", width: "5em", cell: (child) => html`<a href=${hrefOf(child)}>#${child.index}</a>` },
  { title: "Status", width: "104px", cell: ({ status }) => html`<${WorkState} state=${status} />` },
  { title: "Score", kind: "number", width: "7.5em", cell: (child) => score(child.score) },
  { title: "Time", kind: "extra number faint", width: "7em", cell: (child) => (child.sandbox ? "" : duration(child.millis)) },
  { title: "Parent", kind: "extra number faint", width: "5em", cell: ({ parent }) => (parent === null ? "" : `#${parent}`) },
  { title: "Notes", kind: "extra", cell: notes },
];

/** @param {{ name: string, round: Round }} props */
function Children({ name, round: { scores } }) {
  const { status, sort, child } = address.value.params;
  const path = route`/aenv/v1/results/${name}/children` + query({ status, sort, offset: offset(), limit: PAGE });
  /** @type {{ data?: { total: number, rows: Child[] }, scope?: string, error?: string }} */
  const { data, scope, error } = useQuery(path, ["builds", "names"]);
  const statuses = [["", "all"], ["running", "running"], ["ok", "ok", scores.ok], ["failed", "failed", scores.failed], ["unscored", "unscored", scores.unscored]];
  const orders = [["", "By index"], ["highest", "Highest first"], ["lowest", "Lowest first"], ["slowest", "Slowest first"]];
  const controls = html`<${Choices} param="status" label="Status" choices=${statuses} /><${Sort} choices=${orders} />`;
  return html`<div class="split ${child ? "open" : ""}">
    <${Card} title="Children" id="children" aside=${controls}>
      <${Problem} text=${error} />
      ${data?.rows.length
        ? html`<${Table} label="Children" rows=${data.rows} scope=${scope} columns=${COLUMNS} chosen=${child && Number(child)}
            keyOf=${(/** @type {Child} */ it) => it.index} hrefOf=${hrefOf} />`
        : data && html`<${Empty}>${status ? `No child is ${status}.` : "No child has begun."}<//>`}
      <${Pager} total=${data?.total ?? 0} />
    <//>
    ${child && html`<${ChildPanel} key=${child} job=${name} index=${child} />`}
  </div>`;
}

/** @param {Round[]} rounds  The tree follows one line of a search, so the others that leave it are links. */
function branches(rounds) {
  const pickersOf = (/** @type {Round} */ round) => [...new Set(round.children.flatMap((child) => child.picked_by))];
  const forks = rounds.slice(0, -1).filter((round) => pickersOf(round).length > 1);
  return forks.map((round) => html`<span class="faint">
    ${round.job} branches into ${pickersOf(round).map((name, at) => html`${at > 0 && ", "}<a href=${href("names", name)}>${name}</a>`)}
  </span>`);
}

/** @param {{ name: string }} props */
export function Job({ name }) {
  /** @type {{ data?: Round[], error?: string }} */
  const { data: rounds, error } = useQuery(route`/aenv/v1/results/${name}/rounds`, ["builds", "names"]);
  const round = rounds?.find((it) => it.job === name);
  if (!rounds || !round) return html`<${Problem} text=${error} />`;
  const { total, ok, failed, unscored, scored, lowest, highest, mean } = round.scores;
  const hasPicks = rounds.length > 1 || round.children.some((child) => child.picked_by.length > 0);
  return html`
    ${round.is_outdated && html`<section class="card outcome warn" id="outdated">
      <p class="message">These results are from an earlier version of what this job starts from. Apply its file to run it again.</p>
    </section>`}
    <div class="tiles" id="scores">
      <${Tile} label="Finished" value="${number(ok + failed + unscored)} of ${number(total)}" detail="children" />
      <${Tile} label="Failed" value=${number(failed)} detail=${unscored ? `and ${number(unscored)} unscored` : "children"} tone=${failed ? "bad" : ""} />
      <${Tile} label="Highest" value=${score(highest)} detail=${round.best === "highest" ? "is best" : "score"} />
      <${Tile} label="Median" value=${score(round.median)} detail="mean ${score(mean)}" />
      <${Tile} label="Lowest" value=${score(lowest)} detail=${round.best === "lowest" ? "is best" : "score"} />
    </div>
    ${(scored > 0 || rounds.length > 1) && html`<div class="halves">
      <${Card} title="Distribution of scores" id="distribution"><${Distribution} round=${round} /><//>
      ${rounds.length > 1 && html`<${Card} title="Scores by round" id="rounds"><${ByRound} rounds=${rounds} /><//>`}
    </div>`}
    ${hasPicks && html`<${Card} title="Tree of picks" id="picks" aside=${branches(rounds)}><${Picks} rounds=${rounds} current=${name} /><//>`}
    <${Children} name=${name} round=${round} />`;
}
