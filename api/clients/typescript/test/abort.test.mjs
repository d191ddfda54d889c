// What an abort, or leaving an iterator, does to the server's work.

import assert from "node:assert/strict";
import { getEventListeners, once } from "node:events";
import { test } from "node:test";
import { EXITED, held, json, lines, ndjson, noContent, serve } from "./fake-server.mjs";
import { toArray } from "./iterators.mjs";

const REASON = new Error("enough");

test("an abort closes a run's connection", async (test) => {
  const run = held();
  const { client } = await serve(test, [run.answer]);
  const controller = new AbortController();
  const running = client.run("", { signal: controller.signal });
  const closed = once(await run.response, "close");
  controller.abort(REASON);
  await assert.rejects(running, REASON);
  await closed;
});

test("leaving a stream or a batch closes its connection", async (test) => {
  const [run, batch] = [held(), held()];
  const { client } = await serve(test, [run.answer, batch.answer]);
  const cases = [
    { items: client.stream(""), answer: run, event: { type: "stdout", text: "a" } },
    { items: client.map(["", ""]), answer: batch, event: { type: "result", index: 0, ...EXITED } },
  ];
  for (const { items, answer, event } of cases) {
    const first = items.next();
    const response = await answer.response;
    response.write(ndjson([event]));
    assert.equal((await first).done, false);
    await Promise.all([once(response, "close"), items.return()]);
  }
});

test("an aborted signal sends nothing", async (test) => {
  const { client, requests } = await serve(test, [json({})]);
  const signal = AbortSignal.abort(REASON);
  await assert.rejects(client.run("", { signal }), REASON);
  await assert.rejects(client.sandboxes.create({ signal }), REASON);
  await assert.rejects(toArray(client.map([""], { signal })), REASON);
  assert.deepEqual(requests, []);
});

test("a sandbox that starts after an abort is removed", async (test) => {
  const [creation, removal] = [held(), held()];
  const { client, requests } = await serve(test, [creation.answer, removal.answer]);
  const controller = new AbortController();
  const creating = client.sandboxes.create({ signal: controller.signal });
  const response = await creation.response;
  controller.abort(REASON);
  await assert.rejects(creating, REASON);
  response.end('{"id": "late"}');
  (await removal.response).writeHead(204).end();
  assert.equal(requests[1]?.line, "DELETE /v1/sandboxes/late");
});

test("a cell that starts after an abort is interrupted", async (test) => {
  const [cell, interruption] = [held(), held()];
  const { client, requests } = await serve(test, [
    json({ id: "box" }),
    cell.answer,
    interruption.answer,
  ]);
  const context = (await client.sandboxes.get("box")).contexts.get(1);
  const controller = new AbortController();
  const running = context.run("", { signal: controller.signal });
  const response = await cell.response;
  controller.abort(REASON);
  await assert.rejects(running, REASON);
  response.write(ndjson([{ type: "started", id: 7 }]));
  (await interruption.response).writeHead(204).end();
  assert.equal(requests[2]?.line, "POST /v1/sandboxes/box/cells/7/interrupt");
});

test("an abort cancels a build", async (test) => {
  const log = held();
  const { client, requests } = await serve(test, [json({ id: "b" }), log.answer, noContent]);
  const controller = new AbortController();
  const building = client.templates.build("t", { from: "base", signal: controller.signal });
  await log.response;
  controller.abort(REASON);
  await assert.rejects(building, REASON);
  assert.equal(requests[2]?.line, "DELETE /v1/builds/b");
});

test("calls that end leave nothing on their signal", async (test) => {
  const finished = { type: "finished", status: "succeeded", denied: [] };
  const { client, requests } = await serve(test, [
    json({ id: "box" }),
    lines([{ type: "started", id: 1 }, { type: "later" }, finished]),
    lines([{ type: "done" }]),
  ]);
  const { signal } = new AbortController();
  const box = await client.sandboxes.create({ signal });
  assert.ok((await box.contexts.get(1).run("", { signal })).ok);
  await toArray(client.map([""], { signal }));
  assert.deepEqual(getEventListeners(signal, "abort"), []);
  assert.equal(requests.length, 3);
});
