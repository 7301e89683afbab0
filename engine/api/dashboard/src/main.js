// The page's frame: the key, the project, the views, and whether what is shown is up to date.

import { render } from "../vendor/preact.js";
import { address, go, href, readAddress, replace } from "./address.js";
import { Refusal, explain, get, key, setKey } from "./api.js";
import { timeOfDay } from "./format.js";
import { silentSince, useChanges, useQuery } from "./live.js";
import { NameView } from "./name.js";
import { Names } from "./names.js";
import { OverviewView } from "./overview.js";
import { Empty, Problem } from "./parts.js";
import { Sandboxes } from "./sandboxes.js";
import { Store, html, useEffect, useLayoutEffect, useRef, useState } from "./ui.js";

/** @type {Record<string, string>} */
const VIEWS = { overview: "Overview", names: "Names", jobs: "Jobs", sandboxes: "Sandboxes" };
/** Why the last key was dropped. */
const rejection = new Store("");

/** @param {Refusal} refusal */
function reject(refusal) {
  rejection.set(refusal.message);
  setKey("");
}

function Login() {
  /** @param {SubmitEvent & { currentTarget: HTMLFormElement }} event */
  const open = (event) => {
    event.preventDefault();
    rejection.set("");
    setKey(String(new FormData(event.currentTarget).get("key")).trim());
  };
  useLayoutEffect(() => document.getElementById("key")?.focus(), []);
  return html`<form id="login" class="card" onSubmit=${open}>
    <h1>aenv</h1>
    <label for="key">API key</label>
    <input id="key" name="key" type="password" autocomplete="off" required />
    <button class="primary">Open</button>
    <${Problem} text=${rejection.use()} />
    <p class="faint"><code>aenv dashboard</code> prints a link that has the key.</p>
  </form>`;
}

/** For an address that names no project: the key's own. */
function FindProject() {
  const [problem, setProblem] = useState("");
  useEffect(() => {
    get("/aenv/v1/overview").then(
      ({ project }) => replace(href("overview", "", {}, project)),
      (error) => (error instanceof Refusal && error.status === 401 ? reject(error) : setProblem(explain(error))),
    );
  }, []);
  return html`<main><${Problem} text=${problem} /></main>`;
}

/** @param {{ at: Address, overview?: Overview }} props */
function View({ at: { view, item }, overview }) {
  if (view === "overview") return html`<${OverviewView} overview=${overview} />`;
  if (view === "sandboxes") return html`<${Sandboxes} overview=${overview} />`;
  if (!Object.hasOwn(VIEWS, view)) return html`<${Empty}>There is no such view.<//>`;
  return item ? html`<${NameView} key=${item} name=${item} />` : html`<${Names} key=${view} onlyJobs=${view === "jobs"} />`;
}

/** @param {{ at: Address }} props */
function Project({ at }) {
  const isSandbox = at.view === "sandboxes" && /^[a-z0-9]{1,64}$/.test(at.item);
  const { isOpen, refusal } = useChanges(isSandbox ? { sandbox: at.item, service: at.params.service } : {});
  /** @type {{ data?: Overview }} */
  const { data: overview } = useQuery(isOpen ? "/aenv/v1/overview" : null, ["sandboxes", "names", "nodes"]);
  const since = silentSince.use();
  const main = useRef(/** @type {HTMLElement | null} */ (null));

  useEffect(() => void (refusal?.status === 401 && reject(refusal)), [refusal]);
  useEffect(() => {
    document.title = [at.item || VIEWS[at.view], at.project, "aenv"].filter(Boolean).join(" · ");
    // The link that led here is gone, so the keyboard goes on from the top of the new view.
    if (document.activeElement === document.body) main.current?.focus({ preventScroll: true });
  }, [at.view, at.item]);
  useLayoutEffect(() => scrollTo(0, 0), [at.view, at.view === "sandboxes" || at.item]);

  /** @param {{ currentTarget: HTMLSelectElement }} event */
  const switchProject = (event) => go(href(at.view, "", {}, event.currentTarget.value));
  const projects = [...new Set([at.project, ...(overview?.projects ?? [])])].sort();
  const [tone, status] = since || refusal ? ["bad", "not live"] : isOpen ? ["good", "live"] : ["quiet", "connecting"];
  return html`
    <header class="top">
      <a class="brand" href=${href("overview")}>aenv</a>
      <select id="project" aria-label="Project" value=${at.project} onChange=${switchProject}>
        ${projects.map((name) => html`<option key=${name} value=${name}>${name}</option>`)}
      </select>
      <nav aria-label="Views">
        ${Object.entries(VIEWS).map(([view, title]) => html`<a href=${href(view)} aria-current=${view === at.view && "page"}>${title}</a>`)}
      </nav>
      <span id="connection" class="state ${tone}">${status}</span>
      <button class="plain" onClick=${() => setKey("")}>Forget key</button>
    </header>
    ${since && html`<p id="warning" role="alert">
      The server has not answered since ${timeOfDay(since)}. What you see may be out of date.
    </p>`}
    <main ref=${main} tabindex="-1" class=${since ? "stale" : ""}>
      ${refusal && html`<${Problem} text=${refusal.message} /><p><a href="#/">Open this key's own project</a></p>`}
      ${isOpen && html`<${View} at=${at} overview=${overview} />`}
    </main>`;
}

function Page() {
  const [at, secret] = [address.use(), key.use()];
  if (!secret) return html`<${Login} />`;
  return at.project ? html`<${Project} key=${secret + at.project} at=${at} />` : html`<${FindProject} key=${secret} />`;
}

/** The link that `aenv dashboard` prints has the key, which is taken out of the address at once. */
function followAddress() {
  const link = new URLSearchParams(location.hash.startsWith("#/") ? "" : location.hash.slice(1));
  const secret = link.get("key");
  if (secret === null) return readAddress();
  replace(href("overview", "", {}, link.get("project") ?? ""));
  rejection.set("");
  return setKey(secret);
}

addEventListener("hashchange", followAddress);
addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof Element && event.target.matches("input, textarea, select");
  const search = document.getElementById("search");
  if (event.key !== "/" || isTyping || !search) return;
  event.preventDefault();
  search.focus();
});
followAddress();
document.body.replaceChildren();
render(html`<${Page} />`, document.body);
