// A JavaScript context. guest-init's `interpreter.rs` has the protocol.
//
// Cells run as in a browser's console, through the inspector: that allows top-level `await`, and
// declaring a name again. A second thread handles interrupts, since this one may never yield.
"use strict";

const fs = require("node:fs");
const { Session } = require("node:inspector");
const Module = require("node:module");
const { Socket } = require("node:net");
const path = require("node:path");
const util = require("node:util");
const vm = require("node:vm");
const threads = require("node:worker_threads");

const ID_FILE = "/run/spacelet/id";
/** How long a cell has to return to the event loop, before it is terminated. */
const INTERRUPT_TIMEOUT_MS = 100;
/** The same length as `import`, so that column numbers stay right. */
const LOADER = "$mport";
const IMPORT = /^import\b\s*(?:([^"';]*?)\s*\bfrom\s*)?("[^"]*"|'[^']*')(?:\s*with\s*(\{[^}]*\}))?/;

/** @typedef {Record<string, string | Uint8Array>} Fields */

/**
 * Calls `onNumber` with the number on each line.
 * @param {string} pipe
 * @param {(number: number) => void} onNumber
 */
function readNumbers(pipe, onNumber) {
  let rest = "";
  const socket = new Socket({ fd: fs.openSync(pipe, "r"), readable: true, writable: false });
  socket.on("data", (bytes) => {
    const lines = (rest + bytes).split("\n");
    rest = lines.pop() ?? "";
    lines.map(Number).forEach(onNumber);
  });
}

/**
 * Turns the `import` statement that starts `text` into declarations, on as many lines.
 * @param {string} text
 */
function rewriteImport(text) {
  const match = IMPORT.exec(text);
  if (!match) return undefined;
  const [statement, clause = "", source, attributes] = match;
  const load = `await import(${source}${attributes ? `, { with: ${attributes} }` : ""})`;
  const names = clause.replace(/\/\/.*|\/\*[^]*?\*\//g, "");
  const patterns = [
    /^[^\s,{*]+/.exec(names)?.[0].replace(/.+/, "{ default: $& }"),
    /\*\s*as\s+(\S+)/.exec(names)?.[1],
    /\{[^]*\}/.exec(names)?.[0].replace(/\s+as\s+/g, ": "),
  ];
  const bindings = patterns.filter(Boolean).map((pattern) => `${pattern} = ${load}`);
  const code = bindings.length > 0 ? `const ${bindings.join(", ")};` : `void (${load});`;
  return code.replaceAll("\n", " ") + statement.replace(/[^\n]/g, "") + text.slice(statement.length);
}

/** @param {string} source */
function compiles(source) {
  try {
    return Boolean(new vm.Script(`async () => {${source}\n}`));
  } catch {
    return false;
  }
}

/**
 * Node has no loader for the inspector's scripts, so this hands their `import()` calls to ours.
 * A match is such a call only if another reserved word in its place would not compile.
 * @param {string} source
 */
function redirectImportCalls(source) {
  return source.replace(/\bimport(?=\s*\()/g, (word, start) => {
    const probe = `${source.slice(0, start)}enum${source.slice(start + word.length)}`;
    return compiles(source) && !compiles(probe) ? LOADER : word;
  });
}

/** An `import()` that resolves from the working folder. */
function makeLoader() {
  /** @type {any} */
  const module = new Module(path.resolve("cell"));
  module._compile("exports.load = (name, options) => import(name, options);", module.id);
  return module.exports.load;
}

/** Stopping a timer's callback leaves its async id on a stack, which Node would take as fatal. */
function allowTermination() {
  const { noDeprecation } = process;
  process.noDeprecation = true;
  try {
    const { async_hook_fields: fields, constants } = Reflect.get(process, "binding")("async_wrap");
    fields[constants.kCheck] = 0;
  } catch {
    // In this Node, such an interrupt ends the interpreter.
  }
  process.noDeprecation = noDeprecation;
}

/**
 * @param {any} value
 * @returns {Fields}
 */
function describe(value) {
  /** @type {Fields} */
  const fields = { "text/plain": util.inspect(value) };
  if (Array.isArray(value) || (value && Object.getPrototypeOf(value) === Object.prototype)) {
    try {
      fields["application/json"] = JSON.stringify(value) ?? "null";
    } catch {
      // It has a cycle or a BigInt, and only the text will do.
    }
  }
  return fields;
}

/**
 * @param {Record<string, unknown>} bundle
 * @returns {Fields}
 */
function describeRaw(bundle) {
  /** @type {(data: unknown) => string | Uint8Array} */
  const encode = (data) =>
    typeof data === "string" || data instanceof Uint8Array ? data : JSON.stringify(data);
  const entries = Object.entries(bundle);
  return Object.fromEntries(entries.map(([type, data]) => [type.replace(/\s/g, " "), encode(data)]));
}

/**
 * @param {unknown} error
 * @returns {Fields}
 */
function describeError(error) {
  if (!util.types.isNativeError(error) && !(error instanceof Error)) {
    const value = typeof error === "string" ? error : util.inspect(error);
    return { name: "Uncaught", value, traceback: `Uncaught ${value}` };
  }
  const lines = String(error.stack).split("\n");
  const firstOwnFrame = lines.findIndex((line) => /^\s+at .*(node:inspector|context\.cjs)/.test(line));
  const traceback = lines.slice(0, firstOwnFrame < 0 ? undefined : firstOwnFrame).join("\n");
  return { name: String(error.name), value: String(error.message), traceback };
}

/** V8 offers no way to reseed its own, so this is sfc32 with a seed from the kernel. */
function freshRandom() {
  const state = new Uint32Array(4);
  const kernel = fs.openSync("/dev/urandom", "r");
  fs.readSync(kernel, state);
  fs.closeSync(kernel);
  const next = () => {
    const [a, b, c, count] = state;
    const sum = (a + b + count) >>> 0;
    state.set([b ^ (b >>> 9), c + (c << 3), ((c << 21) | (c >>> 11)) + sum, count + 1]);
    return sum;
  };
  return () => ((next() >>> 5) * 2 ** 26 + (next() >>> 6)) / 2 ** 53;
}

class Context {
  /** The running cell's number; its negative while the other thread stops it; or else 0. */
  running = new Int32Array(new SharedArrayBuffer(4));
  number = 0;
  session = new Session();
  copiedAt = 0;
  ownRandom = Math.random;
  /** @type {Map<string, string | undefined>} */
  savedVariables = new Map();

  /** @param {string} folder */
  constructor(folder) {
    this.folder = folder;
    this.reports = fs.openSync(`${folder}/reports`, "w");
    this.session.connect();
    // The inspector yields only references. Passing one to this function gets at the value.
    Reflect.set(globalThis, "receiver", (/** @type {unknown} */ value) => (this.received = value));
    this.session.post("Runtime.evaluate", { expression: "receiver" }, (_, answer) => {
      this.receiver = answer.result.objectId;
    });
    Reflect.deleteProperty(globalThis, "receiver");

    const workerData = { folder, running: this.running };
    const options = { workerData, execArgv: [], env: {}, stdout: true, stderr: true };
    // Starting a worker also turns off the runner's quick exit, which guest-init ignores in a context.
    new threads.Worker(__filename, options).on("message", (number) => {
      const error = { name: "Interrupted", value: "", traceback: "Interrupted" };
      if (number !== 0) this.finish(number, "error", error);
    });
  }

  /**
   * Sends a report in one write, which an interrupt can't cut short.
   * @param {string} kind
   * @param {Fields} fields
   */
  send(kind, fields = {}) {
    const parts = Object.entries(fields).flatMap(([name, data]) => {
      const bytes = Buffer.from(data);
      return [Buffer.from(`${bytes.length} ${name}\n`), bytes];
    });
    const body = Buffer.concat(parts);
    const header = Buffer.from(`${kind} ${this.number} ${body.length}\n`);
    fs.writeFileSync(this.reports, Buffer.concat([header, body]));
  }

  /** @param {number} number */
  async runCell(number) {
    this.number = number;
    this.reseedIfCopied();
    for (const pair of fs.readFileSync(`${this.folder}/variables`, "utf8").split("\0").slice(0, -1)) {
      const name = pair.slice(0, pair.indexOf("="));
      this.savedVariables.set(name, process.env[name]);
      process.env[name] = pair.slice(name.length + 1);
    }
    const source = fs.readFileSync(`${this.folder}/cell`, "utf8");
    Atomics.store(this.running, 0, number);
    this.send("began");
    try {
      const value = await this.evaluate(source, `cell-${number}`);
      this.finish(number, "value", value === undefined ? undefined : describe(value));
    } catch (error) {
      this.finish(number, "error", describeError(error));
    }
  }

  /**
   * Ends the cell, unless `running` has changed since it was `expected`.
   * @param {number} expected
   * @param {string} kind
   * @param {Fields | undefined} fields
   */
  finish(expected, kind, fields) {
    if (Atomics.compareExchange(this.running, 0, expected, 0) !== expected) return;
    Atomics.notify(this.running, 0);
    for (const [name, value] of this.savedVariables) {
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
    this.savedVariables.clear();
    if (fields) this.send(kind, fields);
    this.send("done");
  }

  /**
   * @param {string} source
   * @param {string} name
   * @returns {Promise<unknown>}
   */
  async evaluate(source, name) {
    const expression = `${redirectImportCalls(source)}\n//# sourceURL=${name}`;
    const request = { expression, replMode: true, objectGroup: name };
    /** @type {import("node:inspector").Runtime.EvaluateReturnType} */
    const { result, exceptionDetails: failure } = await new Promise((resolve, reject) => {
      this.session.post("Runtime.evaluate", request, (error, /** @type {any} */ answer) =>
        error ? reject(error) : resolve(answer),
      );
    });
    this.session.post("Runtime.callFunctionOn", {
      objectId: this.receiver,
      functionDeclaration: "function (value) { this(value); }",
      arguments: [result],
    });
    this.session.post("Runtime.releaseObjectGroup", { objectGroup: name });
    const value = this.received;
    if (!failure) return value;
    if (value instanceof SyntaxError && !compiles(source)) {
      const before = source.split("\n").slice(0, failure.lineNumber);
      const start = before.reduce((sum, line) => sum + line.length + 1, failure.columnNumber);
      const rest = value.message.includes("import statement") && rewriteImport(source.slice(start));
      if (rest) return this.evaluate(source.slice(0, start) + rest, name);
      const place = `${name}:${failure.lineNumber + 1}:${failure.columnNumber + 1}`;
      value.stack = `SyntaxError: ${value.message}\n    at ${place}`;
    }
    throw value;
  }

  /** Keeps copies of a sandbox from drawing the same numbers, unless the user has a generator. */
  reseedIfCopied() {
    // A resume keeps the id, but writes it again.
    const copiedAt = fs.statSync(ID_FILE, { throwIfNoEntry: false })?.mtimeMs ?? 0;
    if (copiedAt !== this.copiedAt && Math.random === this.ownRandom) {
      Math.random = this.ownRandom = freshRandom();
    }
    this.copiedAt = copiedAt;
  }
}

function main() {
  const [folder, workingFolder] = process.argv.splice(1).slice(1);
  process.chdir(workingFolder);
  const context = new Context(folder);
  readNumbers("/proc/self/fd/0", (number) => context.runCell(number));
  fs.closeSync(0);
  fs.openSync("/dev/null", "r");
  // So that output has left before the report that follows it.
  for (const stream of [process.stdout, process.stderr]) {
    Reflect.get(stream, "_handle").setBlocking(true);
  }
  Object.assign(globalThis, {
    require: Module.createRequire(path.resolve("cell")),
    display: (/** @type {any} */ value, { raw = false } = {}) =>
      context.send("display", raw ? describeRaw(value) : describe(value)),
  });
  Object.defineProperty(globalThis, LOADER, { value: makeLoader() });
  allowTermination();
  process.on("SIGINT", () => {});
  process.on("uncaughtException", (error) => console.error("Uncaught", error));
}

/** @param {{ folder: string, running: Int32Array }} shared */
function handleInterrupts({ folder, running }) {
  const postToMain = (/** @type {number} */ number) => threads.parentPort?.postMessage(number);
  readNumbers(`${folder}/interrupts`, (number) => {
    postToMain(number);
    Atomics.wait(running, 0, number, INTERRUPT_TIMEOUT_MS);
    if (Atomics.compareExchange(running, 0, number, -number) !== number) return;
    const session = new Session();
    session.connectToMainThread();
    session.post("Runtime.terminateExecution", () => {
      session.disconnect();
      postToMain(-number);
    });
    // If the thread was only slow, and is idle now, this gives it something to terminate.
    postToMain(0);
  });
}

if (threads.isMainThread) main();
else handleInterrupts(threads.workerData);
