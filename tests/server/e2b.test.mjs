// E2B's JavaScript SDK, against the server that the environment names. pytest runs this.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { ALL_TRAFFIC, FileNotFoundError, Sandbox } from "@e2b/code-interpreter";
import { Volume } from "e2b";

// Without these, the SDK would turn to E2B's own service.
for (const name of ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"]) {
  assert.match(process.env[name] ?? "", /^http:\/\/127\.0\.0\.1:/);
}
const sandbox = await Sandbox.create("base", { metadata: { client: "js" }, envs: { A: "é" } });
const { commands, files, pty } = sandbox;
after(() => sandbox.kill());

test("commands", async () => {
  await assert.rejects(commands.run("echo $A $USER; echo no >&2; exit 3", { user: "root" }), {
    stdout: "é root\n",
    stderr: "no\n",
    exitCode: 3,
  });
  const first = await commands.run("cat", { background: true, stdin: true });
  await first.disconnect();
  assert.ok((await commands.list()).some((info) => info.pid === first.pid));
  const second = await commands.connect(first.pid);
  await commands.sendStdin(first.pid, "typed");
  await commands.closeStdin(first.pid);
  assert.equal((await second.wait()).stdout, "typed");

  const sleeper = await commands.run("sleep 600", { background: true });
  assert.ok(await sleeper.kill());
  await assert.rejects(sleeper.wait(), { exitCode: -1 });
  assert.ok(!(await commands.kill(sleeper.pid)));
});

test("terminals", async () => {
  let shown = "";
  const first = await pty.create({ cols: 80, rows: 24, onData() {} });
  await first.disconnect();
  const terminal = await pty.connect(first.pid, {
    onData: (bytes) => void (shown += Buffer.from(bytes)),
  });
  await pty.resize(first.pid, { cols: 97, rows: 31 });
  await pty.sendInput(first.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(shown, /31 97/);
});

test("files", async () => {
  assert.ok(await files.makeDir("in"));
  assert.ok(!(await files.makeDir("in")));
  /** @type {(event: import("e2b").FilesystemEvent) => void} */
  let onEvent = () => {};
  const firstEvent = new Promise((resolve) => (onEvent = resolve));
  const watch = await files.watchDir("in", onEvent, { includeEntry: true });
  const bytes = Uint8Array.from({ length: 100_000 }, (_, index) => index % 251);
  await files.write("in/a", bytes.buffer, { gzip: true });
  const { type, name, entry } = await firstEvent;
  assert.deepEqual([type, name, entry.size], ["create", "a", 100_000]);
  await watch.stop();

  await files.write([
    { path: "in/é", data: "é" },
    { path: "in/empty", data: "" },
  ]);
  assert.deepEqual([await files.read("in/é"), await files.read("in/empty")], ["é", ""]);
  assert.equal((await files.rename("in/a", "in/b")).path, "/home/user/in/b");
  assert.deepEqual(await files.read("in/b", { format: "bytes" }), bytes);
  assert.equal((await files.getInfo("in/b")).size, 100_000);
  await files.remove("in/empty");
  assert.ok(!(await files.exists("in/empty")));
  const names = (await files.list("in")).map((info) => info.name);
  assert.deepEqual(names, ["b", "é"]);
  await assert.rejects(files.read("in/a"), FileNotFoundError);

  await fetch(await sandbox.uploadUrl("signed"), { method: "POST", body: "by URL" });
  assert.equal(await (await fetch(await sandbox.downloadUrl("signed"))).text(), "by URL");
});

test("cells", async () => {
  const printed = await sandbox.runCode("x = 21; print('é' * 100_000); {'x': x}");
  assert.equal(printed.logs.stdout.join(""), "é".repeat(100_000) + "\n");
  assert.deepEqual(printed.results[0].json, { x: 21 });
  assert.equal((await sandbox.runCode("1 / 0")).error?.name, "ZeroDivisionError");

  const context = await sandbox.createCodeContext({ language: "bash", cwd: "/tmp" });
  assert.deepEqual((await sandbox.listCodeContexts()).at(-1), context);
  await sandbox.restartCodeContext(context);
  assert.deepEqual((await sandbox.runCode("pwd", { context })).logs.stdout, ["/tmp\n"]);
  await sandbox.removeCodeContext(context);
  // After a refusal, the SDK's timer would keep Node running.
  await assert.rejects(sandbox.runCode("pwd", { context, requestTimeoutMs: 0 }), /no context/);
});

test("the sandbox's lifecycle", async () => {
  await sandbox.setTimeout(600_000);
  await sandbox.updateNetwork({ allowOut: ["web.test"], denyOut: [ALL_TRAFFIC] });
  const info = await sandbox.getInfo();
  assert.deepEqual(info.network?.allowOut, ["web.test"]);
  const [listed] = await Sandbox.list({ query: { metadata: { client: "js" } } }).nextItems();
  assert.deepEqual([listed.sandboxId, listed.endAt], [sandbox.sandboxId, info.endAt]);
  assert.ok((await sandbox.getMetrics())[0].memUsed > 0);

  assert.ok(await sandbox.pause());
  assert.ok(!(await sandbox.isRunning()));
  await Sandbox.connect(sandbox.sandboxId);
  const snapshot = await sandbox.createSnapshot();
  assert.deepEqual(await sandbox.listSnapshots().nextItems(), [snapshot]);
  assert.ok(await Sandbox.deleteSnapshot(snapshot.snapshotId));

  const [child] = await sandbox.fork();
  assert.ok(child instanceof Sandbox);
  assert.equal((await child.runCode("x * 2")).text, "42");
  const sleeper = await child.commands.run("sleep 600", { background: true });
  const failure = assert.rejects(sleeper.wait(), /killed/);
  await child.kill();
  await failure;
});

test("volumes", async () => {
  const volume = await Volume.create("js");
  await volume.makeDir("/a/b", { force: true });
  await volume.writeFile("/a/b/note", "é", { mode: 0o600 });
  assert.equal(await volume.readFile("/a/b/note"), "é");
  const [entry] = await volume.list("/a/b");
  assert.deepEqual([entry?.path, entry?.mode], ["/a/b/note", 0o600]);
  await volume.remove("/a");
  assert.ok(!(await volume.exists("/a")));
  assert.ok(await Volume.destroy(volume.volumeId));
});
