// Uses Node's most common functions once, so that V8 has compiled them before the snapshot.
//
// Nothing here may draw a random value, start the thread pool or leave anything behind.
"use strict";

const assert = require("node:assert");
const crypto = require("node:crypto");
const { EventEmitter, once } = require("node:events");
const fs = require("node:fs");
const path = require("node:path");
const readline = require("node:readline");
const stream = require("node:stream");
const util = require("node:util");

const sample = () => ({
  text: "it's\n",
  numbers: [1, -2.5, 3n, NaN, 5, 6, 7, 8],
  nested: [{ flag: true, none: null, missing: undefined }],
  map: new Map([["key", [1]]]),
  set: new Set([1]),
  date: new Date(0),
  bytes: Buffer.from("bytes"),
  instance: new (class Point {})(),
});

/** @param {Console} output */
function print(output) {
  output.log(sample(), sample, /a/, Symbol("a"), new Uint8Array(1), Promise.resolve(1));
  output.log("%s %d %i %j %o", "a", 1, 1, {}, []);
  output.error(new TypeError("a", { cause: 1 }));
  output.table([{ a: 1 }]);
  util.inspect(sample(), { depth: null });
}

function compare() {
  assert(true);
  assert.equal(1, 1);
  assert.strictEqual(1, 1);
  assert.notStrictEqual(1, 2);
  assert.match("a", /a/);
  assert.deepEqual(sample().nested, sample().nested);
  assert.deepStrictEqual({ ...sample(), instance: 1 }, { ...sample(), instance: 1 });
  for (const expected of [Error, /1/, { name: "AssertionError" }]) {
    assert.throws(() => assert.deepStrictEqual([1], [2]), expected);
  }
}

function encode() {
  for (const encoding of /** @type {const} */ (["hex", "base64", "utf8"])) {
    Buffer.concat([Buffer.from(Buffer.from("text").toString(encoding), encoding), Buffer.alloc(1)]);
  }
  new TextDecoder().decode(new TextEncoder().encode("text"));
  new URL("https://example.com/a?b=c").searchParams.get("b");
  structuredClone({});
  crypto.createHash("sha256").update("text").digest("hex");
  crypto.createHmac("sha256", "key").update("text").digest("hex");
}

function localize() {
  (1234.5).toLocaleString();
  "a".localeCompare("b");
  new Date(0).toString();
  new Date(0).toLocaleDateString();
}

async function importModule() {
  // An ES module keeps the exports that it first saw, and this module's can't change.
  const source = "import all, { EPERM } from 'node:constants'; export default [all, EPERM]";
  await import(`data:text/javascript,${source}`);
}

function useFiles() {
  path.parse(path.relative("/a", path.join(path.dirname(__filename), path.basename(__filename))));
  fs.readFileSync(__filename);
  fs.readFileSync(__filename, "utf8");
  fs.existsSync(__filename);
  util.format(fs.ReadStream.name);
  fs.statSync(__filename).isFile();
  fs.lstatSync(__filename).isDirectory();
  fs.readdirSync(__dirname, { withFileTypes: true });
  fs.writeFileSync("/dev/null", "text");
  fs.appendFileSync("/dev/null", "text");
  fs.mkdirSync(__dirname, { recursive: true });
  fs.rmSync(path.join(__dirname, "absent"), { recursive: true, force: true });
}

async function useStreams() {
  const emitter = new EventEmitter();
  const emitted = once(emitter, "event");
  emitter.emit("event");
  await emitted;
  const input = new stream.PassThrough();
  const lines = readline.createInterface({ input });
  const sink = new stream.Writable({ write: (_chunk, _encoding, done) => done() });
  const piped = stream.promises.pipeline(stream.Readable.from(["a\n", "b\n"]), input, sink);
  for await (const line of lines) util.format(line);
  await piped;
  const copy = async function* (/** @type {AsyncIterable<unknown>} */ source) {
    yield* source;
  };
  for await (const item of stream.Readable.from(["a"]).compose(copy)) util.format(item);
  const controller = new AbortController();
  controller.signal.addEventListener("abort", () => {}, { once: true });
  controller.abort();
  await util.promisify(process.nextTick)();
}

/**
 * The caller must then run the queued ticks.
 * @param {Console} output
 */
module.exports = (output) => {
  for (const step of [print, compare, encode, localize, importModule, useFiles, useStreams]) {
    // Another version of Node may lack one of these functions.
    (async () => step(output))().catch(output.error);
  }
};
