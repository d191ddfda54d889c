// Which requests are sent again.

import assert from "node:assert/strict";
import { once } from "node:events";
import { Readable } from "node:stream";
import { describe, test } from "node:test";
import { BusyError, ConnectionFailedError, UnavailableError } from "spacelet";
import { EXITED, hangUp, json, problem, serve } from "./fake-server.mjs";

/** @param {string} wait */
const busy = (wait) => problem(429, "busy", { "retry-after": wait });

describe("retries", { concurrency: true }, () => {
  test("a refused run is sent again", async (test) => {
    const { client, requests } = await serve(test, [busy("0"), busy("0"), json(EXITED)]);
    assert.ok((await client.run("1")).ok);
    assert.deepEqual(
      requests.map(({ body }) => body),
      Array(3).fill('{"code":"1"}'),
    );
  });

  test("a Retry-After past the bound is an error", async (test) => {
    const { client, requests } = await serve(test, [
      busy("3600"),
      busy("Fri, 01 Jan 2100 00:00:00 GMT"),
    ]);
    await assert.rejects(client.run("1"), { name: "BusyError", retryAfterSeconds: 3600 });
    await assert.rejects(client.run("1"), BusyError);
    assert.equal(requests.length, 2);
  });

  test("the retries of a server that stays busy come to an end", async (test) => {
    const { client } = await serve(test, [busy("0")], { retrySeconds: 1 });
    await assert.rejects(client.run("1"), BusyError);
  });

  test("an abort ends the wait", async (test) => {
    const { client, requests } = await serve(test, [busy("3600")], { retrySeconds: Infinity });
    await assert.rejects(client.run("1", { signal: AbortSignal.timeout(500) }), {
      name: "TimeoutError",
    });
    assert.ok(requests.length <= 1);
  });

  test("a run that may have begun is never repeated", async (test) => {
    const { client, requests } = await serve(test, [hangUp, problem(503, "unavailable")]);
    await assert.rejects(client.run("1"), ConnectionFailedError);
    await assert.rejects(client.run("1"), UnavailableError);
    assert.equal(requests.length, 2);
  });

  test("a creation is repeated with the same idempotency key", async (test) => {
    const answers = [hangUp, problem(503, "unavailable"), json({ id: "box" })];
    const { client, requests } = await serve(test, answers);
    const box = await client.sandboxes.create();
    await box.snapshot();
    const [first, second, third, other] = requests.map(({ headers }) => headers["idempotency-key"]);
    assert.ok(first && other && other !== first);
    assert.deepEqual([second, third], [first, first]);
  });

  test("a read is tried four times", async (test) => {
    const { client, requests } = await serve(test, [hangUp]);
    await assert.rejects(client.volumes.get("v"), /lost the connection to http:\/\/127/);
    assert.equal(requests.length, 4);
  });

  test("a run is repeated if no connection was made", async (test) => {
    const { client, server, url } = await serve(test, [json(EXITED)]);
    await once(server.close(), "close");
    const running = client.run("1");
    setTimeout(() => server.listen(Number(new URL(url).port), "127.0.0.1"), 100);
    assert.ok((await running).ok);
  });

  test("an upload from a stream is not repeated", async (test) => {
    const { client, requests } = await serve(test, [busy("0")]);
    await assert.rejects(client.volumes.files("v").write("a", Readable.from(["text"])), BusyError);
    assert.deepEqual(
      requests.map(({ body }) => body),
      ["text"],
    );
  });
});
