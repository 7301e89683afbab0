// A project at a glance: what runs, what has failed, and its sandboxes, latencies, pools and nodes over time.

import { address, href, query } from "./address.js";
import { get } from "./api.js";
import { count, duration, mebibytes, number } from "./format.js";
import { useLive, useQuery } from "./live.js";
import { BriefNames } from "./names.js";
import { Bar, Card, Choices, Empty, Problem, State, Tile } from "./parts.js";
import { Plot } from "./plot.js";
import { Table } from "./table.js";
import { clock, html } from "./ui.js";

const BRIEF = 6;
const MOST_POINTS = 2000;
/** @type {Record<string, number>} */
const RANGES_MS = { "": 15 * 60_000, hour: 3_600_000, all: Infinity };
const PHASES = ["creating", "forking", "snapshotting", "pausing", "resuming"];

/** @typedef {{ skew: number, newest: number, series: Series[] }} History  `skew` is how far the server's clock is ahead. */

/**
 * Asks only for the points that are new.
 * @param {AbortSignal} signal
 * @param {History | undefined} before
 * @returns {Promise<History>}
 */
async function loadHistory(signal, before) {
  const since = before?.series.every((it) => it.points.length < MOST_POINTS) ? before.newest : 0;
  /** @type {{ now: number, series: Series[] }} */
  const { now, series } = await get(`/aenv/v1/series${query({ since: since && since - 1 })}`, signal);
  const all = new Map((since && before ? before.series : []).map((it) => [`${it.metric} ${it.of}`, it]));
  for (const { metric, of, points } of series) {
    const earlier = all.get(`${metric} ${of}`)?.points.filter(([at]) => at < since) ?? [];
    all.set(`${metric} ${of}`, { metric, of, points: [...earlier, ...points] });
  }
  const newest = Math.max(since, ...series.map(({ points }) => points[points.length - 1][0]));
  return { skew: now - Date.now(), newest, series: [...all.values()] };
}

/** @param {{ history?: History } & Omit<import("./plot.js").Props, "from" | "to">} props */
function OverTime({ history, ...props }) {
  const now = Math.max(clock.use() + (history?.skew ?? 0), history?.newest ?? 0);
  const first = Math.min(now - 60_000, ...(history?.series ?? []).map(({ points }) => points[0][0] - 1));
  const from = Math.max(first, now - (RANGES_MS[address.value.params.range] ?? RANGES_MS[""]));
  return html`<${Plot} ...${props} from=${from} to=${now + (now - from) / 200} />`;
}

/**
 * @param {History | undefined} history
 * @param {string} metric
 * @param {string} of
 */
const pointsOf = (history, metric, of) => history?.series.find((it) => it.metric === metric && it.of === of)?.points ?? [];

/** @param {{ history?: History }} props */
function Latencies({ history }) {
  const metric = address.value.params.latency === "p95" ? "p95_millis" : "median_millis";
  const lines = PHASES.map((phase, index) => ({ label: phase, points: pointsOf(history, metric, phase), colour: `plot-${index}`, shape: "dots" }));
  const known = lines.filter((line) => line.points.length > 0);
  const choices = html`<${Choices} param="latency" label="Statistic" choices=${[["", "median"], ["p95", "95th percentile"]]} />`;
  return html`<${Card} title="Latency" id="latency" aside=${choices}>
    ${known.length
      ? html`<${OverTime} history=${history} label="How long each phase took" lines=${known} format=${duration} />`
      : html`<${Empty}>No sandbox has started since the server did.<//>`}
  <//>`;
}

/** @param {{ pool: Pool, history?: History }} props */
function PoolCard({ pool, history }) {
  const lines = [
    { label: "warm", points: pointsOf(history, "pool_ready", pool.name), colour: "good", shape: "steps" },
    { label: "out", points: pointsOf(history, "pool_claimed", pool.name), colour: "busy", shape: "steps" },
  ];
  const out = pool.max === null ? number(pool.claimed) : `${number(pool.claimed)} of ${number(pool.max)}`;
  return html`<div class="pool">
    <p><a href=${href("names", pool.name)}>${pool.name}</a> <span class="faint">${pool.ready} of ${pool.warm} warm · ${out} out</span></p>
    <${Problem} text=${pool.error} />
    ${lines[0].points.length > 0 && html`
      <${OverTime} history=${history} label="The pool ${pool.name}" lines=${lines} format=${number} height=${100} isWhole />`}
  </div>`;
}

/** @param {{ nodes: NonNullable<Overview["nodes"]>, history?: History }} props */
function Nodes({ nodes, history }) {
  const names = ["all nodes", ...(nodes.count <= 4 ? nodes.rows.map((node) => node.name).sort() : [])];
  const lines = names.map((name, index) => ({ label: name, points: pointsOf(history, "node_memory_percent", name), colour: `plot-${index}`, shape: "steps" }));
  /** @type {Parameters<typeof Table<ClusterNode>>[0]["columns"]} */
  const columns = [
    { title: "Node", cell: (node) => node.name },
    { title: "State", width: "124px", cell: (node) => html`<${State} state=${node.state} />` },
    { title: "Sandboxes", kind: "number", width: "7em", cell: (node) => number(node.sandboxes) },
    {
      title: "Memory declared", kind: "extra", width: "17em",
      cell: (node) => html`<${Bar} parts=${[["busy", node.used_mib]]} total=${Math.max(node.memory_mib, node.used_mib)} />
        ${" "}${mebibytes(node.used_mib)} of ${mebibytes(node.memory_mib)}`,
    },
  ];
  return html`<${Card} title="Nodes" id="nodes" aside=${html`<span class="faint">${number(nodes.ready)} of ${number(nodes.count)} ready</span>`}>
    <div class="halves">
      <${Table} label="Nodes" rows=${nodes.rows} columns=${columns} keyOf=${(/** @type {ClusterNode} */ node) => node.name} />
      <${OverTime} history=${history} label="Memory declared on the nodes" lines=${lines} format=${(/** @type {number} */ it) => `${it}%`} top=${10} isWhole />
    </div>
  <//>`;
}

/** @param {{ overview?: Overview }} props */
export function OverviewView({ overview }) {
  const { data: history } = useLive("history", ["series", "nodes"], loadHistory);
  const state = "running,building,failed,cancelled";
  /** @type {{ data?: NamePage, error?: string }} */
  const { data: active, error } = useQuery(`/aenv/v1/catalog${query({ state, newest: true, limit: BRIEF })}`, ["names", "builds"]);
  /** @type {{ data?: NamePage }} */
  const { data: jobs } = useQuery(`/aenv/v1/catalog${query({ kind: "job", newest: true, limit: BRIEF })}`, ["names", "builds"]);
  if (!overview || !active || !jobs) return html`<${Problem} text=${error} />`;

  const { running = 0, building = 0, waiting = 0, failed = 0, lazy = 0 } = active.counts;
  const names = Object.values(active.counts).reduce((sum, amount) => sum + amount, 0);
  const sandboxes = [["running", "running", "good"], ["children", "children of jobs", "busy"], ["paused", "paused", "warn"]];
  const lines = sandboxes.map(([of, label, colour]) => ({ label, points: pointsOf(history, "sandboxes", of), colour, shape: "steps" }));
  const ranges = html`<${Choices} param="range" label="Time shown" choices=${[["", "15 min"], ["hour", "1 h"], ["all", "all"]]} />`;
  const morePools = overview.pool_count > overview.pools.length;
  return html`
    <h1 class="unseen">Overview</h1>
    <${Problem} text=${error} />
    <div class="tiles" id="summary">
      <${Tile} label="Running" value=${number(overview.running + overview.children)} to=${href("sandboxes", "", { state: "running" })}
        detail=${overview.children ? `${number(overview.children)} for jobs` : "sandboxes"} />
      <${Tile} label="Paused" value=${number(overview.paused)} to=${href("sandboxes", "", { state: "paused" })}
        detail=${overview.stopped ? `and ${number(overview.stopped)} stopped` : "sandboxes"} />
      <${Tile} label="Under way" value=${number(running + building)} to=${href("names", "", { state: "running,building,waiting" })}
        detail=${waiting ? `${number(waiting)} waiting` : "builds and jobs"} tone=${running + building ? "busy" : ""} />
      <${Tile} label="Failed" value=${number(failed)} to=${href("names", "", { state: "failed" })} detail="builds and jobs" tone=${failed ? "bad" : ""} />
      <${Tile} label="Names" value=${number(names)} to=${href("names")} detail=${lazy ? `${number(lazy)} not built yet` : "in this project"} />
    </div>
    <div class="halves">
      <${Card} title="Sandboxes" aside=${ranges}>
        <${OverTime} history=${history} label="Sandboxes over time" lines=${lines} format=${number} top=${4} isWhole />
      <//>
      <${Latencies} history=${history} />
      <${Card} title="Under way, or gone wrong" id="active"
        aside=${active.total > BRIEF && html`<a href=${href("names", "", { state, sort: "newest" })}>All ${number(active.total)}</a>`}>
        <${BriefNames} label="Under way, or gone wrong" rows=${active.rows} empty="Nothing is being built, and nothing has failed." />
      <//>
      <${Card} title="Latest jobs" id="jobs" aside=${jobs.total > BRIEF && html`<a href=${href("jobs")}>All ${number(jobs.total)}</a>`}>
        <${BriefNames} label="Latest jobs" rows=${jobs.rows} empty="No job has run in this project." />
      <//>
    </div>
    ${overview.pools.length > 0 && html`
      <${Card} title="Pools" id="pools" aside=${morePools && html`<a href=${href("names", "", { kind: "pool" })}>All ${count(overview.pool_count, "pool")}</a>`}>
        <div class="pools">${overview.pools.map((pool) => html`<${PoolCard} key=${pool.name} pool=${pool} history=${history} />`)}</div>
      <//>`}
    ${overview.nodes && html`<${Nodes} nodes=${overview.nodes} history=${history} />`}
    <p class="faint footer">aenv ${overview.version} · ${overview.backend} backend</p>`;
}
