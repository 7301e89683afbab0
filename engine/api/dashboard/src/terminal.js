// A shell in a sandbox. It speaks E2B's process service through the proxy, as the SDKs do.

import { Refusal, explain, request } from "./api.js";
import { html, useEffect, useRef } from "./ui.js";

const HEADER_BYTES = 5;
const END_OF_STREAM = 2;
const SIGHUP = 1;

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
      if (rest[0] & END_OF_STREAM && message.error) throw new Refusal(500, message.error.message);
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
 */
async function runShell(element, headers, closed) {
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
  const hangUp = () => hasEnded || call("SendSignal", { signal: SIGHUP }).then(() => reading.abort());
  addEventListener("pagehide", hangUp, { signal: closed });
  closed.addEventListener("abort", () => {
    observer.disconnect();
    terminal.dispose();
    hangUp();
  });

  let ending = "The connection was lost.";
  try {
    const body = frame({ pty: { size: { cols: terminal.cols, rows: terminal.rows } }, aenv: { shell: "login", keep: "latest" } });
    const response = await request("/process.Process/Start", {
      method: "POST", headers: { ...headers, "Content-Type": "application/connect+json" }, body, signal: reading.signal,
    });
    for await (const { event } of messages(response)) {
      if (event?.start) announce(event.start.pid);
      if (event?.end) ending = `The shell has ended: ${event.end.status}.`;
      if (!event?.data?.pty || closed.aborted) continue;
      const bytes = Uint8Array.from(atob(event.data.pty), (character) => character.charCodeAt(0));
      await new Promise((resolve) => terminal.write(bytes, () => resolve(null)));
    }
  } catch (error) {
    ending = explain(error);
  }
  hasEnded = true;
  if (!closed.aborted) terminal.write(`\r\n\x1b[33m${ending}\x1b[0m`);
}

/** @param {{ id: string, service?: string }} props */
export function TerminalView({ id, service }) {
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  useEffect(() => {
    const closed = new AbortController();
    const headers = { "E2b-Sandbox-Id": id, ...(service && { "Aenv-Service": service }) };
    if (element.current) runShell(element.current, headers, closed.signal);
    return () => closed.abort();
  }, []);
  return html`<div class="screen"><div ref=${element} /></div>
    <p class="faint">An open terminal keeps the sandbox from being idle. Shift+Tab leaves it.</p>`;
}
