// What can be done to a sandbox from the page.

import { Refusal, explain, post, request, route } from "./api.js";
import { Problem } from "./parts.js";
import { html, useRef, useState } from "./ui.js";

/** @param {{ sandbox: Sandbox, hasTerminal: boolean, setHasTerminal: (open: boolean) => void }} props */
export function Actions({ sandbox: { id, state }, hasTerminal, setHasTerminal }) {
  const [isBusy, setIsBusy] = useState(false);
  const [problem, setProblem] = useState("");
  const dialog = useRef(/** @type {HTMLDialogElement | null} */ (null));
  const [isPaused, hasEnded] = [state === "paused", ["stopped", "deleted"].includes(state)];

  /** @param {() => Promise<unknown>} call */
  const run = async (call) => {
    setIsBusy(true);
    setProblem("");
    await call().catch((error) => setProblem(explain(error)));
    setIsBusy(false);
  };
  const fork = async () => {
    const [child] = await (await post("/aenv/v1/fork", { source: id })).json();
    if (child.error) throw new Refusal(500, child.error);
  };
  const pause = () => post(isPaused ? route`/aenv/v1/sandboxes/${id}/connect` : route`/sandboxes/${id}/pause`);
  const remove = () => {
    dialog.current?.close();
    run(() => request(route`/sandboxes/${id}`, { method: "DELETE" }));
  };
  // A button that is disabled outright would lose the keyboard.
  /** @type {(name: string, text: string, isOff: boolean, act: () => void) => Content} */
  const button = (name, text, isOff, act) => html`
    <button id=${name} aria-disabled=${isOff || isBusy} onClick=${() => isOff || isBusy || act()}>${text}</button>`;
  return html`
    <div class="actions">
      ${button("terminal", hasTerminal ? "Close terminal" : "Terminal", !hasTerminal && (hasEnded || isPaused), () => setHasTerminal(!hasTerminal))}
      ${button("fork", "Fork", hasEnded, () => run(fork))}
      ${button("pause", isPaused ? "Resume" : "Pause", hasEnded, () => run(pause))}
      ${button("delete", "Delete", state === "deleted", () => dialog.current?.showModal())}
    </div>
    <${Problem} text=${problem} />
    <dialog ref=${dialog} aria-label="Delete the sandbox">
      <p>Delete <code>${id}</code>? Its files and processes cannot be brought back.</p>
      <div class="actions">
        <button onClick=${() => dialog.current?.close()}>Keep it</button>
        <button id="confirm" class="danger" onClick=${remove}>Delete</button>
      </div>
    </dialog>`;
}
