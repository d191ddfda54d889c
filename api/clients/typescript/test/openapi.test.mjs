// The client keeps up with docs/openapi.json.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import * as spacelet from "spacelet";
import { problem, serve } from "./fake-server.mjs";

const UNUSED_OPERATIONS = [
  // `templates.build` uses start_build, whose id lets it cancel.
  "build_template",
  // These WebSockets carry the protocol of mounts, which only the Rust library speaks.
  "serve_client_folder",
  "take_stream",
];

/** @param {string} path */
const locate = (path) => fileURLToPath(new URL(`../${path}`, import.meta.url));
const openapi = JSON.parse(readFileSync(locate("../../../docs/openapi.json"), "utf8"));

test("the generated types are current", () => {
  execFileSync(process.execPath, [locate("generate.mjs"), "--check"]);
});

test("each operation is called", () => {
  const source = readdirSync(locate("src"))
    .map((name) => readFileSync(locate(`src/${name}`), "utf8"))
    .join("");
  const calls = source.matchAll(/session\.\w+(?:<[^(]*>)?\(\s*"(\w+)"/g);
  const called = new Set(Array.from(calls, (call) => call[1]));
  const operations = Object.values(openapi.paths)
    .flatMap((methods) => Object.values(methods))
    .flatMap((operation) => operation.operationId ?? []);
  assert.deepEqual(operations.filter((name) => !called.has(name)).sort(), UNUSED_OPERATIONS);
});

test("each problem code has an exported class", async (test) => {
  /** @type {string[]} */
  const codes = openapi.components.schemas.ProblemCode.enum;
  const answers = codes.map((code) => problem(400, code));
  const { client } = await serve(test, answers);
  for (const code of codes) {
    const name = `_${code}_error`.replace(/_./g, (pair) => pair.slice(1).toUpperCase());
    const error = await client.run("").catch((error) => error);
    assert.equal(error.constructor, Reflect.get(spacelet, name), name);
    assert.ok(error instanceof spacelet.ProblemError);
    assert.deepEqual([error.name, error.code, error.message], [name, code, `because of ${code}`]);
  }
});
