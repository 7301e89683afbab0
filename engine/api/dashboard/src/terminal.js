// A shell in a sandbox. It speaks E2B's process service through the proxy, as the SDKs do.

import { Refusal, explain, request } from "./api.js";
import { html, useEffect, useRef } from "./ui.js";

const HEADER_BYTES = 5;
const END_OF_STREAM = 2;
const SIGHUP = 1;
const RETRY_MS = 1000;

/** @param {object} message  As a frame of Connect's protocol: a flag, a length and JSON. */
function frame(message) {
  const json = new TextEncoder().encode(JSON.stringify(message));
  const header = new DataView(new ArrayBuffer(HEADER_BYTES));
  header.setUint32(1, json.length);
  return new Blob([header, json]);
}

/** @param {Response} response */
async function* messages(response) {
  const reader = response.body?.getReader();
  let rest = new Uint8Array();
  for (let chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
    rest = new Uint8Array(await new Blob([rest, chunk.value]).arrayBuffer());
    while (rest.length >= HEADER_BYTES) {
      const end = HEADER_BYTES + new DataView(rest.buffer, rest.byteOffset).getUint32(1);
      if (rest.length < end) break;
      const message = JSON.parse(new TextDecoder().decode(rest.subarray(HEADER_BYTES, end)));
      if (rest[0] & END_OF_STREAM && message.error) throw new Refusal(message.error.code === "not_found" ? 404 : 500, message.error.message);
      yield message;
      rest = rest.subarray(end);
    }
  }
}

/** @param {string} text */
const toBase64 = (text) => btoa(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(""));

/**
 * Runs until the shell ends, or until `closed`, which hangs up on it.
 * @param {HTMLElement} element
 * @param {Record<string, string>} headers
 * @param {AbortSignal} closed
 * @param {() => boolean} isPaused  Meanwhile nothing is sent, as that could wake the sandbox.
 */
async function runShell(element, headers, closed, isPaused) {
  // It is by far the largest part of the page, so it is fetched only when it is wanted.
  const [{ Terminal }, { FitAddon }] = await Promise.all([import("../vendor/xterm.js"), import("../vendor/xterm-fit.js")]);
  if (closed.aborted) return;
  const { fontFamily, backgroundColor: background } = getComputedStyle(element);
  const terminal = new Terminal({ fontFamily, fontSize: 13, theme: { background } });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.open(element);
  terminal.attachCustomKeyEventHandler((event) => !(event.key === "Tab" && event.shiftKey));
  fit.fit();
  terminal.focus();

  /** @type {(pid: number) => void} */
  let announce = () => {};
  /** @type {Promise<number>} */
  const started = new Promise((resolve) => (announce = resolve));
  /** @type {(method: string, fields: object) => Promise<unknown>} */
  const call = async (method, fields) => request(`/process.Process/${method}`, {
    method: "POST",
    headers: { ...headers, "Content-Type": "application/json" },
    body: JSON.stringify({ process: { pid: await started }, ...fields }),
    keepalive: method === "SendSignal",
  }).catch(() => null);

  // One call at a time keeps the keys in order, and what is typed meanwhile goes in the next.
  let [typed, sending] = ["", Promise.resolve()];
  terminal.onData((text) => {
    typed += text;
    sending = sending.then(async () => {
      const pty = toBase64(typed);
      typed = "";
      if (pty) await call("SendInput", { input: { pty } });
    });
  });
  terminal.onResize((size) => call("Update", { pty: { size } }));
  const observer = new ResizeObserver(() => fit.fit());
  observer.observe(element);
  const reading = new AbortController();
  let hasEnded = false;
  const hangUp = () => hasEnded || isPaused() || call("SendSignal", { signal: SIGHUP }).then(() => reading.abort());
  addEventListener("pagehide", hangUp, { signal: closed });
  closed.addEventListener("abort", () => {
    observer.disconnect();
    terminal.dispose();
    hangUp();
  });

  /** @type {number | undefined} */
  let pid;
  let offset = 0;
  /** Shows the shell's output from where it had got to, and says how the shell ended, if it did. */
  const follow = async () => {
    const start = { pty: { size: { cols: terminal.cols, rows: terminal.rows } }, aenv: { shell: "login", keep: "latest" } };
    const response = await request(`/process.Process/${pid ? "Connect" : "Start"}`, {
      method: "POST",
      headers: { ...headers, "Content-Type": "application/connect+json", ...(pid && { "Aenv-Offset": String(offset) }) },
      body: frame(pid ? { process: { pid } } : start),
      signal: reading.signal,
    });
    for await (const message of messages(response)) {
      const { event } = message;
      offset = message.offset ?? offset;
      if (event?.start) announce((pid = event.start.pid));
      if (event?.end) return `The shell has ended: ${event.end.status}.`;
      if (closed.aborted) continue;
      if (terminal.options.disableStdin) say("Connected again.");
      terminal.options.disableStdin = false;
      if (!event?.data?.pty) continue;
      const bytes = Uint8Array.from(atob(event.data.pty), (character) => character.charCodeAt(0));
      await new Promise((resolve) => terminal.write(bytes, () => resolve(null)));
    }
    return null;
  };
  const say = (/** @type {string} */ text) => terminal.write(`\r\n\x1b[33m${text}\x1b[0m\r\n`);

  while (!hasEnded && !closed.aborted) {
    let news = "The connection was lost.";
    try {
      const ending = isPaused() && pid ? null : await follow();
      [news, hasEnded] = [ending ?? news, ending !== null];
    } catch (error) {
      [news, hasEnded] = [explain(error), !pid || (error instanceof Refusal && [401, 403, 404].includes(error.status))];
    }
    if (closed.aborted) return;
    if (hasEnded || !terminal.options.disableStdin) say(news);
    // Nobody should type into a shell whose answers they cannot see.
    terminal.options.disableStdin = true;
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

/** @param {{ id: string, service?: string, state: string }} props */
export function TerminalView({ id, service, state }) {
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  const latestState = useRef(state);
  latestState.current = state;
  useEffect(() => {
    const closed = new AbortController();
    const headers = { "E2b-Sandbox-Id": id, ...(service && { "Aenv-Service": service }) };
    const isPaused = () => ["pausing", "paused"].includes(latestState.current);
    if (element.current) runShell(element.current, headers, closed.signal, isPaused);
    return () => closed.abort();
  }, []);
  return html`<div class="screen"><div ref=${element} /></div>
    <p class="faint">An open terminal keeps the sandbox from being idle. Shift+Tab leaves it.</p>`;
}
