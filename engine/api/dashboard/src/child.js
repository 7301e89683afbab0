// One child of a job: how it ended, its output and its files.

import { here, href, query } from "./address.js";
import { explain, request, route } from "./api.js";
import { bytes, duration, score } from "./format.js";
import { useQuery } from "./live.js";
import { Output } from "./output.js";
import { Empty, Facts, Problem, WorkState } from "./parts.js";
import { Panel } from "./panel.js";
import { html, useState } from "./ui.js";

const LONGEST_PREVIEW = 256 * 1024;

/** @param {{ path: string, file: ChildDetail["files"][number] }} props */
function CollectedFile({ path, file }) {
  const [preview, setPreview] = useState(/** @type {string | null} */ (null));
  const [problem, setProblem] = useState("");
  /** @param {(content: Blob) => void | Promise<void>} use */
  const withContent = (use) => request(`${path}/file${query({ path: file.path })}`)
    .then(async (response) => use(await response.blob()))
    .catch((error) => setProblem(explain(error)));
  const show = () => withContent(async (content) => {
    const text = await content.text();
    setPreview(text.includes("\0") ? "(It is not text.)" : text || "(It is empty.)");
  });
  const save = () => withContent((content) => {
    const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(content), download: file.path.split("/").pop() });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  });
  return html`<li>
    <div class="file">
      <code>${file.path}</code><span class="faint">${bytes(file.bytes)}</span>
      ${file.bytes <= LONGEST_PREVIEW && html`
        <button aria-expanded=${preview !== null} onClick=${preview === null ? show : () => setPreview(null)}>${preview === null ? "Show" : "Hide"}</button>`}
      <button onClick=${save}>Download</button>
    </div>
    <${Problem} text=${problem} />
    ${preview !== null && html`<${Output} text=${preview} label=${file.path} />`}
  </li>`;
}

/** @param {{ job: string, index: string }} props */
export function ChildPanel({ job, index }) {
  const path = route`/aenv/v1/results/${job}/children/${index}`;
  /** @type {{ data?: ChildDetail, error?: string }} */
  const { data: child, error } = useQuery(path, ["builds", "names"]);
  const result = child?.result;
  const title = html`<h2>Child #${index}</h2>${child && html`<${WorkState} state=${child.status} />`}`;
  return html`<${Panel} id="child" label="Child ${index}" title=${title} back=${here({ child: "" })} isLoaded=${Boolean(child)}>
    <${Problem} text=${error ?? result?.error} />
    ${child && html`
      <${Facts} facts=${[
        ["Score", child.score?.toString()],
        ...Object.entries(result?.scores ?? {}).map(([name, value]) => [`· ${name}`, score(value)]),
        ["Picked by", child.picked_by.length > 0 && child.picked_by.map((name, at) => html`${at > 0 && ", "}<a href=${href("names", name)}>${name}</a>`)],
        ["Parent", child.parent !== null && `#${child.parent}`],
        ["Exit code", result?.exit_code?.toString()],
        ["Took", result && `${duration(child.millis)}${result.timed_out ? ", and timed out" : ""}`],
        ["Attempts", result && result.attempts > 1 && result.attempts],
        ["Seed", result?.seed.toString()],
        ["Sandbox", child.sandbox && html`<a href=${href("sandboxes", child.sandbox)}><code>${child.sandbox}</code></a>`],
      ]} />
      <h3>The end of its output</h3>
      ${child.output ? html`<${Output} text=${child.output} label="The child's output" />` : html`<${Empty}>It has printed nothing.<//>`}
      ${child.files.length > 0 && html`
        <h3>Files</h3>
        <ul class="files">${child.files.map((file) => html`<${CollectedFile} key=${file.path} path=${path} file=${file} />`)}</ul>`}
      ${child.has_more_files && html`<p class="faint">These are the first ${child.files.length}. <code>aenv results --out</code> fetches them all.</p>`}`}
  <//>`;
}
