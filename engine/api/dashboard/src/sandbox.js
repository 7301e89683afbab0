// One sandbox: what it uses, what it has run and what has happened to it. Only the terminal counts as using it.

import { Actions } from "./actions.js";
import { address, here, href, query } from "./address.js";
import { get, route } from "./api.js";
import { bytes, count, duration, mebibytes, timeOfDay } from "./format.js";
import { useLive, useQuery } from "./live.js";
import { Output } from "./output.js";
import { Panel } from "./panel.js";
import { Choices, Empty, Facts, Problem, Since, State, Until } from "./parts.js";
import { Plot } from "./plot.js";
import { useSteady } from "./table.js";
import { TerminalView } from "./terminal.js";
import { html, useRef, useState } from "./ui.js";

const MEASURE_MS = 5000;
const MOST_SAMPLES = 720;
const FORKS = 8;

/** @param {Sandbox} sandbox  Its source is a name, or the id of a sandbox. */
export const isFork = ({ source, template }) => source !== template && /^[a-z0-9]{20}$/.test(source);

/** @param {{ sandbox: Sandbox }} props */
export const Tags = ({ sandbox: { labels, limits_hit: limits, services, cause } }) => html`
  ${services && html`<span class="tag busy">group of ${services.join(", ")}</span> `}
  ${limits.map((limit) => html`<span class="tag bad">ran out of ${limit}</span>${" "}`)}
  ${Object.entries(labels).map(([name, value]) => html`<span class="tag">${name}=${value}</span>${" "}`)}
  ${cause && html`<span class="note">${cause}</span>`}`;

/** @param {{ sandbox: Sandbox }} props */
function Use({ sandbox: { id, state, memory_mib: limit } }) {
  /** @type {(signal: AbortSignal, before?: Sample[]) => Promise<Sample[]>} */
  const load = async (signal, before = []) => {
    const last = before.at(-1)?.timestampUnix;
    return [...before, ...(await get(route`/sandboxes/${id}/metrics` + query({ start: last && last + 1 }), signal))].slice(-MOST_SAMPLES);
  };
  const { data: samples } = useLive(["paused", "stopped", "deleted"].includes(state) ? null : id, [], load, MEASURE_MS);
  if (!samples?.length) return null;
  const to = samples[samples.length - 1].timestampUnix * 1000 + 500;
  const from = Math.min(samples[0].timestampUnix * 1000 - 500, to - 30_000);
  /** @type {(label: string, colour: string, of: (sample: Sample) => number) => import("./plot.js").Line[]} */
  const lines = (label, colour, of) => [
    { label, colour, points: samples.map((it) => [it.timestampUnix * 1000, of(it)]), shape: samples.length < 2 ? "dots" : "line" },
  ];
  const percent = (/** @type {number} */ value) => `${Math.round(value)}%`;
  return html`<div class="use" id="use">
    <${Plot} label="Use of CPU" lines=${lines("CPU", "plot-0", (it) => it.cpuUsedPct)} format=${percent} top=${100} from=${from} to=${to} height=${96} />
    <${Plot} label="Use of memory" lines=${lines("memory", "plot-1", (it) => it.memUsed / 2 ** 20)} format=${mebibytes} top=${limit} from=${from} to=${to} height=${96} />
  </div>`;
}

/** @param {{ command: Command, isPaused: boolean }} props */
function CommandView({ command: { pid, command, status, cause, millis, output, written, ...rest }, isPaused }) {
  const tone = status === "running" ? (isPaused ? "warn" : "busy") : status === "ended" ? "quiet" : rest.exit_code === 0 ? "good" : "bad";
  const ending = status === "running" && isPaused ? "paused" : cause ? `${status}: ${cause}` : status;
  const when = [rest.started_at && timeOfDay(rest.started_at), millis !== null && duration(millis), `pid ${pid}`];
  const isCut = written > new TextEncoder().encode(output).length;
  return html`<li data-pid=${pid}>
    <code class="command">${command || `process ${pid}`}</code>
    <p><span class="state ${tone}">${ending}</span> <span class="faint">
      ${[...when, isCut && (output ? `the end of ${bytes(written)}` : `${bytes(written)} no longer kept`)].filter(Boolean).join(" · ")}
    </span></p>
    ${output && html`<${Output} text=${output.replace(/\n$/, "")} label="The output of process ${pid}" />`}
  </li>`;
}

/** @param {{ logs: SandboxLogs, scope?: string }} props */
function Commands({ logs: { commands, note, sandbox }, scope }) {
  const list = useRef(null);
  const keyOf = (/** @type {Command} */ it) => `${it.pid} ${it.started_at}`;
  const shown = useSteady(list, commands.toReversed(), keyOf, scope);
  return html`
    ${(note || shown.length === 0) && html`<${Empty}>${note ? `${note[0].toUpperCase()}${note.slice(1)}.` : "It has run no command."}<//>`}
    <ol class="commands" id="commands" ref=${list}>
      ${shown.map(({ row }) => html`<${CommandView} key=${keyOf(row)} command=${row} isPaused=${sandbox.state === "paused"} />`)}
    </ol>`;
}

/** @param {{ id: string }} props */
function Forks({ id }) {
  /** @type {{ data?: Sandbox[] }} */
  const { data = [] } = useQuery(`/aenv/v1/sandboxes${query({ source: id, sort: "newest", limit: FORKS + 1 })}`, ["sandboxes"]);
  return data.length > 0 && html`<h3>Forks</h3><ul class="forks" id="forks">
    ${data.slice(0, FORKS).map((fork) => html`<li key=${fork.id}><a href=${here({}, fork.id)}><code>${fork.id}</code></a> <${State} state=${fork.state} /></li>`)}
    ${data.length > FORKS && html`<li><a href=${href("sandboxes", id, { source: id })}>List them all</a></li>`}
  </ul>`;
}

/** @param {{ id: string }} props */
export function SandboxPanel({ id }) {
  const { service } = address.value.params;
  /** @type {{ data?: SandboxLogs, scope?: string, error?: string }} */
  const { data: logs, scope, error } = useQuery(route`/aenv/v1/sandboxes/${id}/logs` + query({ service }), ["sandboxes", "commands"]);
  const [hasTerminal, setHasTerminal] = useState(false);
  const title = html`<h2><code>${id}</code></h2>${logs && html`<${State} state=${logs.sandbox.state} />`}`;
  const panel = (/** @type {Content} */ content) => html`
    <${Panel} id="sandbox" label="Sandbox ${id}" title=${title} back=${here({ service: "" }, "")} isLoaded=${Boolean(logs)}>
      <${Problem} text=${error} />${content}
    <//>`;
  if (!logs) return panel(null);

  const { sandbox, events } = logs;
  const { source, services, job } = sandbox;
  const origin = job ? href("jobs", job, { child: String(sandbox.index) }) : isFork(sandbox) ? here({}, source) : href("names", source);
  return panel(html`
    ${!job && html`<${Actions} sandbox=${sandbox} hasTerminal=${hasTerminal} setHasTerminal=${setHasTerminal} />`}
    <${Facts} facts=${[
      [job ? "Job" : "From", html`<a href=${origin}>${source}${job && `, child #${sandbox.index}`}</a>`],
      ["Machine", `${count(sandbox.cpus, "CPU")}, ${mebibytes(sandbox.memory_mib)}`],
      ["Started", html`<${Since} at=${sandbox.started_at} />`],
      ["Ends", sandbox.ends_at && html`<${Until} at=${sandbox.ends_at} />`],
    ]} />
    <p class="tags"><${Tags} sandbox=${sandbox} /></p>
    ${services && html`<${Choices} param="service" label="Service" choices=${services.map((name, index) => [index ? name : "", name])} />`}
    ${hasTerminal && html`<${TerminalView} key=${service} id=${id} service=${service} state=${sandbox.state} />`}
    <${Use} sandbox=${sandbox} />
    <${Forks} id=${id} />
    <h3>Commands, newest first</h3>
    <${Commands} logs=${logs} scope=${scope} />
    <h3>History</h3>
    <ol class="events" id="events">
      ${events.map(({ at, state, cause }) => html`<li key=${at + state}><time class="faint">${timeOfDay(at)}</time> <${State} state=${state} /> ${cause}</li>`)}
    </ol>`);
}
