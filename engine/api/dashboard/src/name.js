// One name: what it comes from, and its last build with the steps, their times and the log.

import { href, query } from "./address.js";
import { get, route } from "./api.js";
import { duration, number } from "./format.js";
import { Job } from "./job.js";
import { useLive, useQuery } from "./live.js";
import { BriefNames } from "./names.js";
import { Output } from "./output.js";
import { Bar, Card, Empty, Facts, Problem, Since, WorkState } from "./parts.js";
import { html } from "./ui.js";

const MOST_LINES = 2000;
const DEPENDENTS = 10;

/**
 * Asks only for the lines that are new.
 * @param {string} name
 * @param {AbortSignal} signal
 * @param {NameDetail | undefined} before
 * @returns {Promise<NameDetail>}
 */
async function load(name, signal, before) {
  const old = before?.build;
  const line = old ? old.first_line + old.lines.length : 0;
  /** @type {NameDetail} */
  const detail = await get(route`/aenv/v1/catalog/${name}` + query({ line }), signal);
  if (!old || !line || !detail.build) return detail;
  if (detail.started_at !== before.started_at) return load(name, signal, undefined);
  if (detail.build.first_line !== line) return detail;
  const lines = [...old.lines, ...detail.build.lines].slice(-MOST_LINES);
  return { ...detail, build: { ...detail.build, lines, first_line: line + detail.build.lines.length - lines.length } };
}

/** @param {{ build: Build, state: string }} props */
function Steps({ build: { steps, lines, first_line: first, failure }, state }) {
  /** @type {(from: number, to?: number) => string} */
  const between = (from, to = Infinity) => lines.slice(Math.max(from - first, 0), Math.max(to - first, 0)).join("\n");
  const longest = Math.max(...steps.map((step) => step.millis ?? 0), 1);
  const before = between(0, steps[0]?.line);
  /** @type {(step: Step, index: number) => Content} */
  const show = (step, index) => {
    const text = between(step.line, steps[index + 1]?.line);
    const isLast = index === steps.length - 1;
    const ending = failure ? "bad" : state === "cancelled" ? "warn" : "good";
    const tone = step.millis === null ? "busy" : step.cached ? "quiet" : isLast ? ending : "good";
    const time = step.millis === null ? html`<${Since} at=${step.started_at} suffix="" />` : step.cached ? "cached" : duration(step.millis);
    return html`<li key=${index}>
      <div class="step">
        <span class="state ${tone}" /><code>${step.text}</code>
        <${Bar} parts=${[[tone, step.cached ? 0 : (step.millis ?? 0)]]} total=${longest} /><span class="time">${time}</span>
      </div>
      ${text && html`<${Output} text=${text} label="The output of ${step.text}" />`}
    </li>`;
  };
  return html`
    ${first > 0 && html`<p class="faint">The first ${number(first)} lines of the log are no longer kept.</p>`}
    ${before && html`<${Output} text=${before} label="The output before the first step" />`}
    <ol class="steps">${steps.map(show)}</ol>`;
}

/** @param {{ detail: NameDetail }} props */
function Outcome({ detail: { build, note, state, is_built: isBuilt, name } }) {
  const failure = state === "failed" ? build?.failure : null;
  if (!failure && (!note || ["running", "building"].includes(state))) return null;
  return html`<section class="card outcome ${state === "failed" ? "bad" : "warn"}" id="outcome">
    <p class="message">${failure?.message ?? note}</p>
    ${failure && html`<${Facts} facts=${[["Exit code", failure.exit_code?.toString()], ["Written at", failure.place]]} />`}
    ${failure?.output && html`<${Output} text=${failure.output} label="The end of its output" />`}
    ${failure && isBuilt && html`<p class="faint">Until a build succeeds, ${name} stands for what it did before.</p>`}
  </section>`;
}

/** @param {{ name: string }} props */
function Dependents({ name }) {
  /** @type {{ data?: NamePage }} */
  const { data } = useQuery(`/aenv/v1/catalog${query({ from: name, limit: DEPENDENTS })}`, ["names"]);
  if (!data?.total) return null;
  const all = data.total > DEPENDENTS && html`<a href=${href("names", "", { from: name })}>All ${number(data.total)}</a>`;
  return html`<${Card} title="Made from it" aside=${all}><${BriefNames} label="Made from it" rows=${data.rows} empty="" /><//>`;
}

/** @param {{ name: string }} props */
export function NameView({ name }) {
  /** @type {{ data?: NameDetail, error?: string }} */
  const { data: detail, error } = useLive(name, ["names", "builds", "sandboxes"], (signal, before) => load(name, signal, before));
  if (!detail) return html`<${Problem} text=${error} />`;
  const { kind, state, build, ancestors, dataset, started_at: started, finished_at: finished } = detail;
  const isJob = kind === "job";
  const isWorking = ["running", "building"].includes(state);
  const lineage = ancestors.map((it, index) => html`${index > 0 && " → "}<a href=${href("names", it)}>${it}</a>`);
  const noBuild = state === "lazy" ? "It is built when it is first used." : "No build of it has been recorded.";
  return html`
    <div class="toolbar" id="title">
      <h1>${name}</h1><span class="tag">${kind}</span><${WorkState} state=${state} />
      <a class="button end" href=${href("sandboxes", "", { source: name })}>Its sandboxes</a>
    </div>
    <${Problem} text=${error} />
    <${Facts} facts=${[
      ["From", lineage.length > 0 && lineage],
      ["Dataset", dataset && html`<a href=${href(isJob ? "jobs" : "names", "", { dataset })}>${dataset}</a>`],
      ["Started", started && (finished || isWorking) && html`<${Since} at=${started} />`],
      ["Took", started && finished && duration(Date.parse(finished) - Date.parse(started))],
      ["File", detail.file],
    ]} />
    <${Outcome} detail=${detail} />
    ${isJob && html`<${Job} name=${name} />`}
    ${(!isJob || Boolean(build?.lines.length)) && html`
      <${Card} title=${isJob ? "Log" : isWorking ? "Build" : "Last build"} id="build">
        ${build?.steps.length || build?.lines.length
          ? html`<${Steps} build=${build} state=${state} />`
          : html`<${Empty}>${build ? (isWorking ? "It is waiting for its turn, or for its parent." : "It had no steps.") : noBuild}<//>`}
      <//>`}
    ${!isJob && html`<${Dependents} name=${name} />`}`;
}
