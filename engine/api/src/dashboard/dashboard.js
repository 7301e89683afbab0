// Asks the API every second, and redraws what has changed. The key is kept only in this script's memory.

import { graph, latency } from "./drawings.js";
import { logs, pools, sandboxes } from "./panels.js";

const INTERVAL_MS = 1000;
const byId = (id) => document.getElementById(id);
const drawn = new Map();
let credentials = null;
let chosen = null;

async function get(path, headers = {}) {
  const response = await fetch(`..${path}`, { headers: { ...credentials, ...headers }, signal: AbortSignal.timeout(30_000) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.message), { status: response.status });
  return body;
}

function draw(id, render, data) {
  const text = JSON.stringify(data);
  if (drawn.get(id) !== text) byId(id).replaceChildren(...render(data));
  drawn.set(id, text);
}

async function drawLogs() {
  const id = chosen;
  const events = id && (await get(`/aenv/v1/sandboxes/${id}/events`).catch(() => null));
  // Asking a paused sandbox could wake it.
  const isRunning = events?.at(-1).state === "running";
  const commands = isRunning ? await get("/logs", { "E2b-Sandbox-Id": id }).catch(() => []) : [];
  if (id === chosen) draw("logs", logs, events && { id, events, commands });
}

async function refresh() {
  const routes = ["status", "names", "sandboxes", "latencies"];
  const [status, names, rows, samples] = await Promise.all(routes.map((route) => get(`/aenv/v1/${route}`)));
  byId("summary").textContent = `project ${status.project} · ${status.backend} backend · ${status.running} running, ${status.paused} paused`;
  draw("graph", graph, names);
  draw("pools", pools, status.pools);
  draw("sandboxes", sandboxes, [rows, chosen]);
  draw("latency", latency, samples);
  drawLogs();
}

async function follow(key, project) {
  const own = { "X-API-Key": key.trim(), ...(project && { "Aenv-Project": project }) };
  credentials = own;
  while (credentials === own) {
    try {
      await refresh();
      byId("problem").textContent = "";
    } catch (error) {
      byId("problem").textContent = error.status ? error.message : "The server does not answer.";
      if ([401, 403].includes(error.status)) credentials = null;
    }
    byId("login").hidden = credentials !== null;
    document.querySelector("main").hidden = credentials === null;
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  }
}

function followLink() {
  const link = new URLSearchParams(location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
  if (link.has("key")) follow(link.get("key"), link.get("project"));
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  follow(byId("key").value, null);
  byId("key").value = "";
});
byId("sandboxes").addEventListener("click", ({ target }) => {
  if (target.value) chosen = target.value;
  drawLogs();
});
window.addEventListener("hashchange", followLink);
followLink();
