// The JavaScript SDK, against the server that the environment names.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { writeFile } from "node:fs/promises";
import { test } from "node:test";

import { FileNotFoundError, Sandbox, SandboxNotFoundError, Template, TimeoutError, Volume } from "e2b";

async function create(context, template = "base", options = {}) {
  const sandbox = await Sandbox.create(template, options);
  context.after(() => sandbox.kill());
  return sandbox;
}

test("commands", async (context) => {
  const sandbox = await create(context, "base", { envs: { A: "b" } });
  assert.equal((await sandbox.commands.run("echo $A é")).stdout, "b é\n");
  await assert.rejects(sandbox.commands.run("echo no >&2; exit 3"), { exitCode: 3, stderr: "no\n" });
  await assert.rejects(sandbox.commands.run("sleep 60", { timeoutMs: 300 }), TimeoutError);

  const command = await sandbox.commands.run("tr a-z A-Z", { background: true, stdin: true });
  await command.disconnect();
  await sandbox.commands.sendStdin(command.pid, "typed");
  const again = await sandbox.commands.connect(command.pid);
  await sandbox.commands.closeStdin(command.pid);
  assert.equal((await again.wait()).stdout, "TYPED");
});

test("a terminal", async (context) => {
  const sandbox = await create(context);
  const chunks = [];
  const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData: (data) => chunks.push(data) });
  await sandbox.pty.resize(terminal.pid, { cols: 100, rows: 30 });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(Buffer.concat(chunks).toString(), /30 100/);
});

test("files, watching and signed URLs", async (context) => {
  const sandbox = await create(context);
  const { promise: seen, resolve } = Promise.withResolvers();
  const watcher = await sandbox.files.watchDir("/tmp", resolve);
  const files = ["/tmp/a/same", "/tmp/b c+d/same"].map((path) => ({ path, data: path }));
  await sandbox.files.write(files);
  assert.equal((await seen).name, "a");
  await watcher.stop();
  for (const { path, data } of files) {
    assert.equal(await sandbox.files.read(path), data);
    assert.equal(await (await fetch(await sandbox.downloadUrl(path))).text(), data);
  }
  await assert.rejects(sandbox.files.read("/missing"), FileNotFoundError);

  const form = new FormData();
  form.append("file", new Blob(["sent"]), "uploaded");
  assert.equal((await fetch(await sandbox.uploadUrl(), { method: "POST", body: form })).status, 200);
  assert.equal((await sandbox.files.getInfo("uploaded")).size, 4);
});

test("pause, list, fork, snapshot and kill", async (context) => {
  const metadata = { "a b": `x&y=${randomUUID()}` };
  const sandbox = await create(context, "base", { metadata });
  await sandbox.files.write("state", "kept");
  assert.deepEqual([await sandbox.pause(), await sandbox.pause(), await sandbox.isRunning()], [true, false, false]);
  const listed = await Sandbox.list({ query: { metadata } }).nextItems();
  assert.deepEqual(listed.map((info) => [info.sandboxId, info.state]), [[sandbox.sandboxId, "paused"]]);

  await sandbox.connect();
  const [child] = await sandbox.fork();
  assert.equal(await child.files.read("state"), "kept");
  const { snapshotId } = await child.createSnapshot();
  assert.deepEqual([await child.kill(), await child.kill()], [true, false]);
  await assert.rejects(Sandbox.connect(child.sandboxId), SandboxNotFoundError);
  assert.equal(await (await create(context, snapshotId)).files.read("state"), "kept");
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);
});

test("a template", async (context) => {
  const name = `js-${randomUUID()}`;
  await writeFile("copied.txt", name);
  const template = Template({ fileContextPath: process.cwd() }).fromBaseImage().copy("copied.txt", "/tmp/");
  const log = [];
  await Template.build(template.runCmd("cat /tmp/copied.txt"), name, { onBuildLogs: (entry) => log.push(entry.message) });
  assert.ok(log.includes(name), log.join("\n"));
  assert.equal(await (await create(context, name)).files.read("/tmp/copied.txt"), name);
  assert.equal(await Sandbox.deleteSnapshot(name), true);
});

test("a volume", async (context) => {
  const volume = await Volume.create(`js-${randomUUID()}`);
  await volume.writeFile("/in", "text");
  const sandbox = await create(context, "base", { volumeMounts: { "/data": volume } });
  await sandbox.commands.run("cp /data/in /data/out");
  await sandbox.kill();
  assert.equal(await volume.readFile("/out"), "text");
  assert.equal(await Volume.destroy(volume.volumeId), true);
});
