// How `map` cuts its source into requests.

import assert from "node:assert/strict";
import { test } from "node:test";
import { ConnectionFailedError, TooLargeError, UnauthorizedError } from "spacelet";
import { EXITED, lines, problem, serve } from "./fake-server.mjs";
import { toArray } from "./iterators.mjs";

/** Gives each run's code as its output, last run first.
 * @type {import("./fake-server.mjs").Answer} */
const echo = (response, request) => {
  /** @type {{code: string}[]} */
  const runs = JSON.parse(request.body).runs;
  const results = runs.map(({ code }, index) => ({
    type: "result",
    index,
    ...EXITED,
    stdout: code,
  }));
  lines([{ type: "later" }, ...results.reverse(), { type: "done" }])(response, request);
};

/** @param {import("./fake-server.mjs").Request[]} requests */
const runCounts = (requests) => requests.map(({ body }) => JSON.parse(body).runs.length);

test("an endless source is read one part at a time, and is closed", async (test) => {
  const { client, requests } = await serve(test, [echo]);
  let taken = 0;
  let isClosed = false;
  function* programs() {
    try {
      for (;;) yield String(taken++);
    } finally {
      isClosed = true;
    }
  }
  const items = client.map(programs());
  assert.equal(taken, 0);
  const seen = new Set();
  for await (const { index, result } of items) {
    assert.equal(result?.stdout, String(index));
    assert.ok(taken - seen.size <= 2000);
    if (seen.add(index).size === 4001) break;
  }
  assert.deepEqual(runCounts(requests), [2000, 2000, 2000]);
  assert.ok(isClosed);
});

test("a request holds at most 4 MiB", async (test) => {
  const { client, requests } = await serve(test, [echo]);
  await toArray(client.map("", Array(5).fill("é".repeat(600_000))));
  assert.deepEqual(runCounts(requests), [3, 2]);
});

test("a source that stalls holds back neither its runs nor an abort", async (test) => {
  const { client } = await serve(test, [echo]);
  async function* programs() {
    yield "first";
    await new Promise(() => {});
  }
  const controller = new AbortController();
  const items = client.map(programs(), { signal: controller.signal });
  assert.equal((await items.next()).value?.result?.stdout, "first");
  const next = items.next();
  controller.abort();
  await assert.rejects(next, { name: "AbortError" });
});

test("a run that is too large, or malformed, spoils no other", async (test) => {
  const { client } = await serve(test, [
    (response, request) =>
      (request.body.length > 200 ? problem(413, "too_large") : echo)(response, request),
  ]);
  /** @type {any[]} */
  const programs = ["a", "b".repeat(300), 7, "c", "d"];
  /** @type {import("spacelet").Progress[]} */
  const reports = [];
  const items = await toArray(client.map(programs, { progress: (report) => reports.push(report) }));
  items.sort((a, b) => a.index - b.index);
  assert.deepEqual(
    items.map((item) => item.problem?.code ?? item.result?.stdout),
    ["a", "too_large", "invalid", "c", "d"],
  );
  assert.deepEqual(
    reports.map(({ done }) => done),
    [1, 2, 3, 4, 5],
  );
  assert.deepEqual(reports.at(-1), { done: 5, failed: 2, total: 5 });
});

test("defaults that are too large end the batch", async (test) => {
  const { client, requests } = await serve(test, [problem(413, "too_large")]);
  await assert.rejects(toArray(client.map(["a", "b"])), TooLargeError);
  assert.deepEqual(runCounts(requests), [2, 0]);
});

test("a batch that has begun is not repeated", async (test) => {
  const result = { type: "result", index: 0, ...EXITED };
  const revoked = { type: "problem", status: 401, code: "unauthorized", detail: "revoked" };
  const { client, requests } = await serve(test, [lines([result]), lines([result, revoked])]);
  await assert.rejects(toArray(client.map(["a", "b"])), ConnectionFailedError);
  await assert.rejects(toArray(client.map(["a", "b"])), UnauthorizedError);
  assert.equal(requests.length, 2);
});

test("the defaults are sent once, under the API's names", async (test) => {
  const { client, requests } = await serve(test, [echo]);
  const options = { concurrency: 2, deny: ["a.test"], cpuTimeoutSeconds: 1, env: { myName: "a" } };
  await toArray(client.map("code", ["text", Uint8Array.of(255)], options));
  assert.deepEqual(JSON.parse(requests[0]?.body ?? ""), {
    concurrency: 2,
    defaults: {
      code: "code",
      policy: { deny: ["a.test"] },
      cpu_timeout_seconds: 1,
      env: { myName: "a" },
    },
    runs: [{ stdin: "text" }, { stdin_base64: "/w==" }],
  });
});

test("the bar ends with the totals", async (test) => {
  const { client } = await serve(test, [echo]);
  const write = test.mock.method(process.stderr, "write", () => true);
  await toArray(client.map(["a", "b"], { progress: true }));
  assert.match(String(write.mock.calls.at(-1)?.arguments[0]), /^\[#{20}\] 2\/2 runs, [\d.]+\/s\n$/);
});

test("a program with no inputs is an error", async (test) => {
  const { client } = await serve(test, [echo]);
  await assert.rejects(
    toArray(client.map(/** @type {any} */ ("print(1)"))),
    /iterable of programs/,
  );
});
