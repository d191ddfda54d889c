// The warm Node runner: waits for a job, then becomes `node FILE` or `node -e CODE`.
//
// guest-init starts `node program` with this file preloaded. Node then fetches `Module.runMain` and
// calls it. Here the fetch waits for the job, and yields one of Node's own functions, so no frame
// of ours is ever on the stack. Whatever throws before that wait makes guest-init use a cold Node.
/// <reference lib="es2024.arraybuffer" />
"use strict";

const fs = require("node:fs");
const Module = require("node:module");
const path = require("node:path");

/**
 * Node's internal APIs.
 * @typedef {object} Internals
 * @property {(id: string) => any} require
 * @property {(name: string) => any} binding
 * @property {object} primordials
 */

/** Node's own modules that may have something to write as the process ends. */
const STATEFUL_MODULES = ["sqlite", "trace_events", "wasi"];

/** How many random values Node caches. */
const CACHED_UUIDS = 128;
const CACHED_INTEGERS = 1024;

/** The size of the state of V8's generator, xorshift128+. */
const STATE_BYTES = 16;
/** V8 draws a context's seed a byte at a time. */
const STEPS_PER_SEED = 8;

/**
 * Reaches Node's internals through the inspector. `--expose-internals` would stay in force for the
 * user's code and its workers.
 * @returns {Internals}
 */
function findInternals() {
  const session = new (require("node:inspector").Session)();
  /** @type {(method: string, parameters: object) => any} */
  const post = (method, parameters) => {
    let answer;
    session.post(method, parameters, (_, result) => (answer = result));
    return answer;
  };
  session.connect();
  // `process.binding` closes over the variables of Node's first bootstrap script.
  const { objectId } = post("Runtime.evaluate", { expression: "process.binding" }).result;
  /** @type {{ name: string, value: { objectId: string } }[]} */
  const slots = post("Runtime.getProperties", { objectId }).internalProperties;
  post("Runtime.callFunctionOn", {
    objectId: slots.find((slot) => slot.name === "[[Scopes]]")?.value.objectId,
    functionDeclaration: "function () { globalThis.scopes = Array.from(this, (scope) => scope.object); }",
  });
  session.disconnect();
  /** @type {any[]} */
  const scopes = Reflect.get(globalThis, "scopes");
  Reflect.deleteProperty(globalThis, "scopes");
  const found = scopes.find((scope) => "requireBuiltin" in scope);
  const { requireBuiltin, internalBinding, primordials } = found;
  return { require: requireBuiltin, binding: internalBinding, primordials };
}

/**
 * Opening a standard stream makes its pipe non-blocking, even for `writeSync` and child processes.
 * This opens it, and puts that effect off until the program first uses the stream.
 * @param {"stdout" | "stderr"} name
 */
function openAhead(name) {
  const original = Object.getOwnPropertyDescriptor(process, name) ?? {};
  const handle = Reflect.get(process[name], "_handle");
  handle.setBlocking(true);
  let isUsed = false;
  const get = () => {
    if (!isUsed) handle.setBlocking(false);
    isUsed = true;
    return original.get?.call(process);
  };
  Object.defineProperty(process, name, { get });
}

/**
 * Loads Node's own modules `names`, and has V8 compile what a first program is likely to need. None
 * of them may read the user's files or draw a random value as it loads. guest-init discards the
 * output.
 * @param {Internals} internals
 * @param {string[]} names
 */
function loadCommonModules(internals, names) {
  const fd = fs.openSync("/proc/self/fd/1", "w");
  const sink = new (require("node:net").Socket)({ fd, readable: false, writable: true });
  // The test runner reads the command line as it loads. That is known to be harmless in Node 20.
  const isSafe = (/** @type {string} */ name) => !name.startsWith("test") || process.version.startsWith("v20.");
  const ids = names.filter(isSafe).map((name) => `node:${name}`).filter(Module.isBuiltin);
  // V8 otherwise compiles each function at its first call.
  const { setFlagsFromString } = internals.binding("v8");
  setFlagsFromString("--no-lazy");
  ids.forEach((id) => require(id));
  setFlagsFromString("--lazy");
  internals.require("internal/modules/esm/loader").getOrInitializeCascadedLoader();
  const output = new console.Console(sink);
  output.log("%s", "text", 1, [{}]);
  output.log(1);
  if (ids.length > 0) {
    const script = path.join(__dirname, "warm-up.cjs");
    require(script)(output);
    delete require.cache[script];
  }
  Reflect.get(process, "_tickCallback")();
  Reflect.get(sink, "_handle").close();
  openAhead("stdout");
  openAhead("stderr");
}

/**
 * Whether the generator state `after` lies one seed further than `before`.
 * @param {Buffer} before
 * @param {Buffer} after
 */
function isOneSeedLater(before, after) {
  let low = before.readBigUInt64LE(0);
  let high = before.readBigUInt64LE(8);
  for (let step = 0; step < STEPS_PER_SEED; step++) {
    const mixed = BigInt.asUintN(64, low ^ (low << 23n));
    [low, high] = [high, mixed ^ (mixed >> 17n) ^ high ^ (high >> 26n)];
  }
  return low === after.readBigUInt64LE(0) && high === after.readBigUInt64LE(8);
}

/**
 * The offsets at which a generator has drawn one seed between two copies of memory.
 * @param {Buffer} before
 * @param {Buffer} after
 */
function findAdvancedStates(before, after) {
  /** @type {number[]} */
  const offsets = [];
  /** @type {(start: number, end: number) => boolean} */
  const differs = (start, end) => before.compare(after, start, end, start, end) !== 0;
  /** @type {(start: number, end: number) => void} */
  const search = (start, end) => {
    if (!differs(start, end)) return;
    if (end - start > 8) {
      const middle = start + Math.floor((end - start) / 16) * 8;
      search(start, middle);
      search(middle, end);
    } else if (
      differs(end, end + 8) &&
      isOneSeedLater(before.subarray(start), after.subarray(start))
    ) {
      offsets.push(start);
    }
  };
  search(0, before.length - 8);
  return offsets;
}

/**
 * V8 seeds each context's `Math.random`, at its first use, from a generator that belongs to the
 * isolate. Nothing reseeds that one: `--random-seed` has 32 bits, and gives all contexts the same
 * sequence. So this finds it, as the only bytes of the C heap that seeding a context advances.
 * @param {number} memory This process's memory, open.
 * @returns {number} The address of its state.
 */
function findIsolateGenerator(memory) {
  const seedContext = require("node:vm").runInNewContext("Math.random");
  const heap = [...fs.readFileSync("/proc/self/maps", "latin1").matchAll(/^(\w+)-(\w+) .*\[heap]$/gm)];
  const start = Number(`0x${heap.at(0)?.[1]}`);
  const size = Number(`0x${heap.at(-1)?.[2]}`) - start;
  // A resizable buffer lies outside that heap, and can be freed at once.
  const copies = new ArrayBuffer(2 * size, { maxByteLength: 2 * size });
  const before = Buffer.from(copies, 0, size);
  const after = Buffer.from(copies, size, size);
  fs.readSync(memory, before, 0, size, start);
  seedContext();
  fs.readSync(memory, after, 0, size, start);
  const [offset, ...others] = findAdvancedStates(before, after);
  copies.resize(0);
  if (offset === undefined || others.length > 0) throw new Error("V8's generator was not found");
  return start + offset;
}

/** @returns {() => void} Gives `Math.random` a fresh seed, in this context and all later ones. */
function prepareReseeding() {
  const memory = fs.openSync("/proc/self/mem", "r+");
  const kernel = fs.openSync("/dev/urandom", "r");
  const address = findIsolateGenerator(memory);
  const written = Buffer.alloc(STATE_BYTES);
  const drawn = Buffer.alloc(STATE_BYTES);
  return () => {
    fs.readSync(kernel, written, 0, STATE_BYTES, null);
    fs.writeSync(memory, written, 0, STATE_BYTES, address);
    Math.random();
    fs.readSync(memory, drawn, 0, STATE_BYTES, address);
    // A Node that used `Math.random` while starting has seeded this context already.
    if (drawn.equals(written)) Math.random = require("node:vm").runInNewContext("Math.random");
    fs.closeSync(memory);
    fs.closeSync(kernel);
  };
}

/**
 * Loads the template's modules, which may draw random values or keep hold of `Math.random`.
 * @param {string[]} imports
 * @returns {() => void} Drops the random state that they have left in Node.
 */
function importTemplateModules(imports) {
  const unseeded = Math.random;
  let source = require("node:vm").runInNewContext("Math.random");
  Math.random = () => source();
  imports.forEach((id) => Module.createRequire(path.resolve("program"))(id));
  Math.random = unseeded;
  return () => {
    source = require("node:vm").runInNewContext("Math.random");
    const { randomInt, randomUUID } = require("node:crypto");
    for (let count = 0; count < CACHED_UUIDS; count++) randomUUID();
    for (let count = 0; count < CACHED_INTEGERS; count++) randomInt(2);
  };
}

/**
 * @param {Internals} internals
 * @returns {() => void} Takes the time since this call out of the process's age.
 */
function prepareClocks(internals) {
  const { milestones, constants } = internals.binding("performance");
  const timing = internals.require("internal/perf/utils");
  const { now } = timing;
  const startUp = now();
  let waited = 0;
  timing.now = () => now() - waited;
  process.uptime = function uptime() {
    return timing.now() / 1e3;
  };
  return () => {
    const wallTime = Date.now();
    waited = now() - startUp;
    for (let index = 0; index < milestones.length; index++) {
      if (milestones[index] > 0) milestones[index] += waited * 1e6;
    }
    const origin = constants.NODE_PERFORMANCE_MILESTONE_TIME_ORIGIN_TIMESTAMP;
    milestones[origin] = (wallTime - startUp) * 1e3;
  };
}

/**
 * @param {Internals} internals
 * @returns {(code: string) => () => void} Yields Node's own main script for `-e`, given the code.
 */
function prepareEval(internals) {
  const main = internals.binding("builtins").compileFunction("internal/main/eval_string");
  const { getOptionValue } = internals.require("internal/options");
  return (code) => {
    /** @type {Record<string, object>} */
    const replaced = {
      "internal/options": {
        getOptionValue: (/** @type {string} */ name) =>
          name === "--eval" ? code : getOptionValue(name),
      },
      "internal/process/pre_execution": {
        prepareMainThreadExecution() {},
        markBootstrapComplete() {},
      },
    };
    const load = (/** @type {string} */ id) => replaced[id] ?? internals.require(id);
    process.execArgv.push("-e", code);
    Object.defineProperty(process, "_eval", { value: code, enumerable: true, configurable: true });
    return main.bind(undefined, process, load, internals.binding, internals.primordials);
  };
}

/**
 * Calls `action`, then gives `object` back the properties that it had.
 * @param {object} object
 * @param {() => void} action
 */
function withPropertiesRestored(object, action) {
  const before = Object.getOwnPropertyDescriptors(object);
  action();
  for (const key of Reflect.ownKeys(object)) {
    if (!Object.hasOwn(before, key)) Reflect.deleteProperty(object, key);
  }
  Object.defineProperties(object, before);
}

/**
 * Has V8 compile both ways of starting a program, by running an empty program each way.
 * @param {(code: string) => () => void} evaluator
 */
function precompileStartup(evaluator) {
  const empty = path.join(__dirname, "empty.js");
  Module.runMain(empty);
  withPropertiesRestored(globalThis, evaluator("0"));
  Reflect.deleteProperty(process, "mainModule");
  Reflect.deleteProperty(process, "_eval");
  delete require.cache[empty];
  process.execArgv.length = 0;
}

/**
 * Skips Node's teardown after a program has succeeded, if that has no visible effect. guest-init
 * then reports status 0, and kills the process.
 * @param {Internals} internals
 * @param {string} exitFifo
 */
function prepareQuickExit(internals, exitFifo) {
  const { openSync, writeSync } = fs;
  const hooks = () => [process.emit, Reflect.get(process, "reallyExit")];
  const ownHooks = hooks();
  /** @type {string[]} */
  const loaded = Reflect.get(process, "moduleLoadList");
  const preloadedCount = loaded.length;
  // Where this is set, Node finds an unsettled top-level `await` only after the event.
  const entry = internals.binding("util").privateSymbols.entry_point_promise_private_symbol;
  const neverNotified = new Int32Array(new SharedArrayBuffer(4));
  const teardownMatters = () =>
    process.listenerCount("exit") > 1 ||
    Boolean(process.exitCode) ||
    // Node finishes what its thread pool has queued, even on `process.exit`.
    Reflect.get(process, "_getActiveRequests")().length > 0 ||
    hooks().some((hook, index) => hook !== ownHooks[index]) ||
    loaded.slice(preloadedCount).some((name) => STATEFUL_MODULES.some((id) => name.includes(id))) ||
    Object.keys(require.cache).some((name) => name.endsWith(".node")) ||
    (entry !== undefined && Reflect.get(globalThis, entry) !== undefined);
  /** @param {number} status */
  const onExit = (status) => {
    try {
      if (teardownMatters() || status !== 0 || !Reflect.get(process, "_exiting")) return;
      writeSync(openSync(exitFifo, fs.constants.O_WRONLY), "1\0");
      Atomics.wait(neverNotified, 0, 0);
    } catch {
      // Node then ends as it always does.
    }
  };
  process.on("exit", onExit);
  process.once("worker", () => process.off("exit", onExit));
  // This call only makes V8 compile the function.
  onExit(1);
}

/**
 * Otherwise start-up would leave a collection due, and every first program would pay for it.
 * @param {Internals} internals
 */
function collectGarbage(internals) {
  const { setFlagsFromString } = internals.binding("v8");
  setFlagsFromString("--expose-gc");
  const collect = require("node:vm").runInNewContext("gc");
  setFlagsFromString("--no-expose-gc");
  collect();
}

/**
 * Tells guest-init that all is ready, and waits for the job that comes after the snapshot.
 * @param {number} channel
 */
function waitForJob(channel) {
  fs.writeSync(channel, "\n");
  const [kind, source = "", count, ...rest] = fs.readFileSync(channel, "utf8").split("\0");
  fs.closeSync(channel);
  const args = rest.splice(0, Number(count));
  for (let index = 0; index + 1 < rest.length; index += 2) {
    process.env[String(rest[index])] = rest[index + 1];
  }
  return { kind, source, args };
}

/** @param {number} channel */
function warmUp(channel) {
  const exitFifo = String(process.env.SPACELET_EXIT_FIFO);
  delete process.env.SPACELET_CHANNEL;
  delete process.env.SPACELET_EXIT_FIFO;
  const imports = String(process.env.SPACELET_IMPORTS).split(" ").filter(Boolean);
  delete process.env.SPACELET_IMPORTS;
  const hiddenImports = String(process.env.SPACELET_HIDDEN_IMPORTS).split("\n").filter(Boolean);
  delete process.env.SPACELET_HIDDEN_IMPORTS;
  const [, ...imageOptions] = String(process.env.NODE_OPTIONS).split(" ");
  delete process.env.NODE_OPTIONS;
  if (imageOptions.length > 0) process.env.NODE_OPTIONS = imageOptions.join(" ");
  process.chdir(String(process.env.PWD));
  const internals = findInternals();
  const restartClocks = prepareClocks(internals);
  const evaluator = prepareEval(internals);
  precompileStartup(evaluator);
  loadCommonModules(internals, hiddenImports);
  const renewImports = imports.length > 0 ? importTemplateModules(imports) : undefined;
  const reseed = prepareReseeding();
  collectGarbage(internals);
  precompileStartup(evaluator);
  prepareQuickExit(internals, exitFifo);

  const { runMain } = Module;
  Object.defineProperty(Module, "runMain", {
    get() {
      Object.defineProperty(Module, "runMain", { value: runMain, writable: true });
      const { kind, source, args } = waitForJob(channel);
      reseed();
      renewImports?.();
      restartClocks();
      const file = kind === "file" ? [path.resolve(source)] : [];
      process.argv = [process.execPath, ...file, ...args];
      /^/.exec(""); // Clears `RegExp.$1` and the like.
      return kind === "file" ? runMain.bind(Module, file[0]) : evaluator(source);
    },
  });
}

/** Workers inherit the preload, and the wall time at which the process started. */
function correctWorkerClock() {
  const age = performance.now();
  Object.defineProperty(performance, "timeOrigin", { value: Date.now() - age, configurable: true });
}

delete require.cache[__filename];
if (require("node:worker_threads").isMainThread) {
  try {
    warmUp(Number(process.env.SPACELET_CHANNEL));
  } catch (error) {
    fs.writeSync(2, String(error));
    process.exit(1);
  }
} else {
  correctWorkerClock();
}
