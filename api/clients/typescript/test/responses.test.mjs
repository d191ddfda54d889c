// Responses that are long, late, cut off, or from a later release.

import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { ConnectionFailedError, PausedError } from "spacelet";
import { EXITED, json, lines, ndjson, problem, serve } from "./fake-server.mjs";
import { toArray } from "./iterators.mjs";

const OUTPUT = { type: "stdout", text: "é" };
const RESULT = { type: "result", ...EXITED };

describe("responses", { concurrency: true }, () => {
  test("field names are converted, and the keys of maps are not", async (test) => {
    const map = { snake_case: "a", camelCase: "b" };
    const { client, requests } = await serve(test, [
      json({ id: "box", disk_bytes: 1, metadata: map }),
    ]);
    const { info } = await client.sandboxes.create({ diskBytes: 1, env: map, metadata: map });
    assert.deepEqual(JSON.parse(requests[0]?.body ?? ""), {
      disk_bytes: 1,
      env: map,
      metadata: map,
    });
    assert.deepEqual(info, { id: "box", diskBytes: 1, metadata: map });
  });

  test("unknown fields, events and codes are passed on", async (test) => {
    const { client } = await serve(test, [
      lines([{ type: "later" }, { ...RESULT, new_field: 1 }]),
      problem(418, "constructor"),
    ]);
    const [unknown, result] = await toArray(client.stream(""));
    assert.deepEqual(unknown, { type: "later" });
    assert.equal(Reflect.get(result ?? {}, "newField"), 1);
    await assert.rejects(client.run(""), {
      name: "ProblemError",
      status: 418,
      code: "constructor",
    });
  });

  test("a line may be split anywhere", async (test) => {
    const { client } = await serve(test, [
      (response) => {
        for (const byte of Buffer.from(ndjson([OUTPUT, RESULT]))) response.write(Buffer.of(byte));
        response.end();
      },
    ]);
    assert.deepEqual((await toArray(client.stream("")))[0], OUTPUT);
  });

  test("a stream that doesn't reach its last event throws", async (test) => {
    const { client } = await serve(test, [
      lines([OUTPUT]),
      (response) => response.end('{"type":'),
      (response) => response.write(ndjson([OUTPUT]), () => response.destroy()),
      lines([{ type: "problem", status: 409, code: "paused", detail: "it is paused" }]),
    ]);
    for (const kind of [...Array(3).fill(ConnectionFailedError), PausedError]) {
      await assert.rejects(toArray(client.stream("")), kind);
    }
  });

  test("a download that is cut off throws", async (test) => {
    const { client } = await serve(test, [
      (response) => response.write("a", () => response.destroy()),
    ]);
    await assert.rejects(client.volumes.files("v").read("a"), /cut off/);
  });

  test("another server's answer is quoted, and a redirect is not followed", async (test) => {
    const { client, requests } = await serve(test, [
      (response) => response.writeHead(307, { location: "/other" }).end("moved"),
      (response) => response.end("<html>"),
    ]);
    await assert.rejects(client.run(""), { name: "ProblemError", message: /307: moved/ });
    await assert.rejects(client.run(""), /not JSON, but starts with "<html>"/);
    assert.equal(requests.length, 2);
  });

  test("a list follows its pages over one connection", async (test) => {
    const pages = [
      json({ items: [{ name: "a" }], next: "a b" }),
      json({ items: [{ name: "b" }], next: null }),
    ];
    const { client, requests, server } = await serve(test, pages);
    let connections = 0;
    server.on("connection", () => connections++);
    assert.deepEqual(await toArray(client.volumes.list()), [{ name: "a" }, { name: "b" }]);
    assert.equal(requests[1]?.line, "GET /v1/volumes?limit=1000&after=a+b");
    assert.equal(connections, 1);
  });

  test("a build gives its template and its log", async (test) => {
    const { client, requests } = await serve(test, [
      json({ id: "b" }),
      lines([{ type: "log", text: "step 1" }, { type: "built" }]),
      json({ items: [{ name: "base" }, { name: "tools" }], next: null }),
    ]);
    const built = await client.templates.build("tools", { files: { a: "a" }, executable: ["a"] });
    assert.deepEqual(built, { name: "tools", log: ["step 1"] });
    const file = { path: "a", content_base64: "YQ==", executable: true };
    assert.deepEqual(JSON.parse(requests[0]?.body ?? ""), { files: [file] });
  });

  test("a silence longer than the timeout of idle connections is no error", async (test) => {
    const { client } = await serve(test, [
      (response, request) => setTimeout(json(EXITED), 4200, response, request),
    ]);
    assert.ok((await client.run("")).ok);
  });
});
