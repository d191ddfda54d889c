// The client with real guests, on the server that the environment names. pytest runs this.

import assert from "node:assert/strict";
import { Readable } from "node:stream";
import { after, test } from "node:test";
import {
  Client,
  InvalidError,
  map,
  NotFoundError,
  PausedError,
  PortClosedError,
  run,
  Sandbox,
  UnauthorizedError,
} from "spacelet";
import { toArray } from "./iterators.mjs";

assert.match(process.env.SPACELET_URL ?? "", /^http:\/\/127\.0\.0\.1:/);
const BYTES = Buffer.of(0, 255, 10, 128);
const client = new Client();
const box = await Sandbox.create({ env: { my_Name: "é" }, allow: [], timeoutSeconds: 900 });
const { files, processes, contexts } = box;
after(() => box.remove());

test("a run takes and gives bytes, and reports a failure", async () => {
  const code = "cat; cat a b > out; head -c 99 /dev/zero > large; exit 3";
  const result = await run(code, {
    language: "bash",
    stdin: BYTES,
    files: { a: "é", b: BYTES },
    outputs: ["*"],
    outputLimitBytes: 50,
    timeoutSeconds: 300,
  });
  assert.deepEqual([result.ok, result.exitCode, result.stdoutBytes], [false, 3, BYTES]);
  assert.deepEqual(result.files, { out: Buffer.concat([Buffer.from("é"), BYTES]) });
  assert.deepEqual(result.skippedFiles, ["large"]);
  assert.match(result.text, /\[exited, exit code 3\]$/);
  assert.equal(typeof result.usage.cpuSeconds, "number");
  await assert.rejects(run("", /** @type {object} */ ({ timeout: 1 })), /unknown field `timeout`/);
});

test("a batch has an item for each run", async () => {
  const programs = ["print(1)", { code: "", template: "none" }, "exit(2)", "'\ud800'"];
  const items = await toArray(map(programs, { rewind: true, timeoutSeconds: 300 }));
  items.sort((a, b) => a.index - b.index);
  assert.deepEqual(
    items.map(({ ok, result, problem }) => [ok, problem?.code ?? result?.exitCode]),
    [
      [true, 0],
      [false, "not_found"],
      [false, 2],
      [false, "invalid"],
    ],
  );
  await assert.rejects(toArray(map(["1"], { timeoutSeconds: -1 })), InvalidError);
});

test("files", async () => {
  const path = "in/a b+&é";
  await files.makeFolder("in");
  const watch = await files.watch("in");
  assert.equal((await files.write(path, Readable.from([BYTES, "text"]))).size, 8);
  for await (const event of watch.events()) {
    assert.equal(event.type === "changed" && event.path, "a b+&é");
    break;
  }
  await watch.stop();

  await files.writeArchive("copy", files.readArchive("in"));
  await files.move("copy/a b+&é", "copy/moved");
  async function* broken() {
    yield "part";
    throw new Error("the source failed");
  }
  await assert.rejects(files.write("copy/moved", broken()), /the source failed/);
  assert.deepEqual(await files.read("copy/moved"), Buffer.concat([BYTES, Buffer.from("text")]));
  await files.remove("in");
  assert.deepEqual([await files.exists("in"), await files.exists("copy")], [false, true]);
  await files.write("/root/empty", "", { user: "root" });
  const listed = await toArray(files.list("/root", { user: "root" }));
  assert.ok(listed.some((file) => file.path === "/root/empty" && file.size === 0));
  await assert.rejects(files.write("/root/large", Buffer.alloc(2 ** 22)), {
    name: "ForbiddenError",
  });
});

test("processes and terminals", async () => {
  assert.equal((await box.exec(["printenv", "my_Name"])).stdout, "é\n");
  const cat = await processes.start("cat", { openInput: true, label: "cat" });
  assert.deepEqual(
    (await toArray(processes.list())).map(({ label }) => label),
    ["cat"],
  );
  assert.equal(await cat.poll(), null);
  await (await processes.get(cat.id)).write(BYTES, { close: true });
  assert.deepEqual((await cat.wait()).stdoutBytes, BYTES);

  const shell = await processes.start("read line; stty size; exec sleep 600", {
    terminal: { columns: 80, rows: 24 },
  });
  await shell.resize(97, 31);
  await shell.write("\n");
  let position;
  let shown = "";
  for await (const event of shell.events()) {
    position = event.position ?? undefined;
    if (event.type === "stdout" && (shown += event.text).includes("31 97\r\n")) break;
  }
  await shell.signal(15);
  assert.deepEqual(
    (await toArray(shell.events({ position }))).map(({ type }) => type),
    ["ended"],
  );
  assert.equal((await shell.poll())?.exitCode, 143);
  const sleeper = await processes.start(["sleep", "600"]);
  await sleeper[Symbol.asyncDispose]();
  assert.equal((await sleeper.poll())?.status, "signaled");
});

test("leaving a process's stream kills it", async () => {
  let started;
  for await (const event of box.streamExec(["sleep", "600"])) {
    assert.ok(event.type === "started");
    started = await processes.get(event.id);
    break;
  }
  assert.equal((await started?.wait())?.status, "signaled");
});

test("cells share a context, and stopping one keeps its variables", async () => {
  await Promise.all([box.runCode("a = 6"), box.runCode("b = 7")]);
  const cell = await box.runCode("display({'snake_case': 1}); print('out'); a * b");
  assert.deepEqual([cell.ok, cell.stdout, cell.value?.text], [true, "out\n", "42"]);
  assert.deepEqual(cell.displays[0]?.json, { snake_case: 1 });
  assert.equal((await box.runCode("1 / 0")).error?.name, "ZeroDivisionError");

  const code = "import time; print('asleep', flush=True); time.sleep(3600)";
  for await (const event of box.streamCode(code)) if (event.type === "stdout") break;
  const controller = new AbortController();
  await assert.rejects(
    async () => {
      for await (const event of box.streamCode(code, { signal: controller.signal })) {
        if (event.type === "stdout") controller.abort();
      }
    },
    { name: "AbortError" },
  );
  assert.equal((await (await Sandbox.connect(box.id)).runCode("a")).text, "6");
});

test("a separate context", async () => {
  const context = await contexts.create("bash", { env: { A: "1" } });
  assert.equal((await (await context.submit("B=2; echo $A$B")).wait()).stdout, "12\n");
  await context.interrupt();
  await context.restart();
  assert.equal((await context.run("echo $A$B")).stdout, "1\n");
  await context.close();
  assert.ok((await toArray(contexts.list())).every(({ id }) => id !== context.id));
});

test("a guest's port", async () => {
  await assert.rejects(box.ports.request(8000), PortClosedError);
  await box.runCode("import socket; web = socket.create_server(('', 8000))");
  const serving = box.runCode(`
for _ in range(2):
    with web.accept()[0] as peer:
        peer.sendall(b"HTTP/1.0 404 Not Found\\n\\n" + peer.recv(9999).split()[1])`);
  const { status, body } = await box.ports.request(8000, "/a?b=c");
  assert.deepEqual([status, body.toString()], [404, "/a?b=c"]);
  assert.equal(await (await fetch(box.ports.url(8000, "/d?e=f"))).text(), "/d?e=f");
  assert.ok((await serving).ok);
  assert.throws(() => box.ports.url(8000, "../8001"), /leads out/);
});

test("the policy and the usage", async () => {
  const { policy } = await box.setPolicy({ allow: [], deny: ["denied.test"] });
  assert.match(policy.deny.join(), /denied\.test/);
  // The guest accepts the connection before the proxy decides, so only a read waits for the denial.
  const cell = await box.runCode("import socket; socket.create_connection(('denied.test', 443)).recv(1)");
  assert.match(cell.text, /\[no connection to denied\.test/);
  assert.ok((await toArray(box.audit())).some(({ event }) => event === "deny"));
  assert.ok((await box.usage()).cpuSeconds > 0);
  assert.equal((await box.update({ retentionSeconds: 600 })).retentionSeconds, 600);
});

test("snapshots, pauses and removal", async () => {
  const other = await client.sandboxes.create();
  const snapshot = await other.snapshot("empty");
  assert.deepEqual(await toArray(client.snapshots.list()), [await client.snapshots.get("empty")]);
  await other.runCode("a = 1");
  await other.rollback();
  assert.equal((await other.runCode("a")).error?.name, "NameError");
  await client.snapshots.remove(snapshot.id);

  assert.equal((await other.pause()).state, "paused");
  assert.deepEqual(
    (await toArray(client.sandboxes.list("paused"))).map(({ id }) => id),
    [other.id],
  );
  await assert.rejects(other.exec("true"), PausedError);
  assert.equal((await other.resume()).state, "running");
  await other.remove();
  await other[Symbol.asyncDispose]();
  await assert.rejects(other.refresh(), NotFoundError);
  await assert.rejects(other.files.exists("a"), NotFoundError);
});

test("volumes", async () => {
  await client.volumes.create("data");
  const volume = client.volumes.files("data");
  await volume.makeFolder("empty");
  await volume.write("a", BYTES);
  assert.deepEqual([await volume.read("a"), (await volume.info("a")).size], [BYTES, 4]);
  await volume.remove("a");
  assert.deepEqual(
    (await toArray(volume.list())).map(({ kind }) => kind),
    ["folder"],
  );
  await client.volumes.remove("data");
});

// A build that succeeds takes a snapshot, which is too slow for this file.
test("a build that fails", async () => {
  const recipe = { from: "image.tar", files: { "image.tar": BYTES }, noCache: true };
  await assert.rejects(client.templates.build("broken", recipe), {
    name: "InvalidError",
    message: /image\.tar/,
  });
  const [build] = await toArray(client.builds.list());
  assert.equal((await client.builds.get(build?.id ?? "")).state, "failed");
  await assert.rejects(client.templates.remove("broken"), NotFoundError);
  await assert.rejects(client.templates.share("base", ["*"]), { name: "ForbiddenError" });
  assert.ok((await toArray(client.templates.list())).some(({ name }) => name === "base"));
});

test("keys", async () => {
  const { keys } = new Client({ apiKey: process.env.FIRST_KEY });
  const key = await keys.create("typescript");
  const { secret } = await keys.rotate(key.id);
  const volumes = () => toArray(new Client({ apiKey: secret }).volumes.list());
  assert.deepEqual(await volumes(), []);
  await keys.revoke(key.id);
  await assert.rejects(volumes(), UnauthorizedError);
  await keys.purge(key.id);
  assert.ok((await toArray(keys.list())).every(({ id }) => id !== key.id));
});
