// Runs a batch of any length as consecutive requests.

import { runBody } from "./bodies.js";
import { ConnectionFailedError, errorFromProblem, ProblemError } from "./errors.js";
import { encodeJson } from "./json.js";
import type { Schemas } from "./models.js";
import type { Run, RunOptions } from "./options.js";
import { type EncodedRun, pack, type Source } from "./packing.js";
import { type Progress, ProgressBar } from "./progress.js";
import { readEvents } from "./responses.js";
import { type RunResult, runResult } from "./results.js";
import type { Session } from "./session.js";

export interface MapOptions extends RunOptions {
  /** How many run at once. The default is the number of the server's CPUs. */
  concurrency?: number;
  /** A function to call as each run ends, or whether to show a bar. By default a terminal gets one. */
  progress?: boolean | ((progress: Progress) => void);
}

/** What became of one run. A program that fails has a result, and not a problem. */
export type BatchItem = {
  /** The run's place in the source, from 0. */
  index: number;
} & (
  | { ok: boolean; result: RunResult; problem?: undefined }
  | { ok: false; result?: undefined; problem: ProblemError }
);

export type Entry = string | Uint8Array | Run;

function failure(index: number, problem: ProblemError): BatchItem {
  return { index, ok: false, problem };
}

function isRefusedBody(error: unknown): error is ProblemError {
  return error instanceof ProblemError && (error.status === 400 || error.status === 413);
}

class Batch {
  /** The body of each request, up to its first run. */
  readonly #head: string;
  #areDefaultsAccepted = false;

  constructor(
    private readonly session: Session,
    private readonly defaults: Run,
    concurrency: number | undefined,
    private readonly signal: AbortSignal | undefined,
  ) {
    const shared = encodeJson({ concurrency, defaults: runBody(defaults) });
    this.#head = `${shared.slice(0, -1)},"runs":[`;
  }

  async *run(source: Source<Entry>): AsyncGenerator<BatchItem, void> {
    const encode = (entry: Entry) => this.#encode(entry);
    for await (const part of pack(source, encode, Buffer.byteLength(this.#head), this.signal)) {
      for (const { index, json } of part) {
        if (typeof json === "string") continue;
        yield failure(
          index,
          errorFromProblem({ status: 400, code: "invalid", detail: json.message }),
        );
      }
      yield* this.#runPart(part.filter(({ json }) => typeof json === "string"));
    }
  }

  #encode(entry: Entry): string {
    if (typeof entry === "string" || entry instanceof Uint8Array) {
      const field = this.defaults.code === undefined ? "code" : "stdin";
      return encodeJson(runBody({ [field]: entry }));
    }
    if (typeof entry !== "object" || entry === null || Array.isArray(entry)) {
      throw new TypeError("a run must be a string, or an object of options");
    }
    return encodeJson(runBody(entry));
  }

  #open(part: EncodedRun[]) {
    const content = `${this.#head}${part.map(({ json }) => json).join(",")}]}`;
    return this.session.openStream("run_batch", { content, signal: this.signal });
  }

  /** Halves a request whose body is refused, until the run at fault is alone. */
  async *#runPart(part: EncodedRun[]): AsyncGenerator<BatchItem, void> {
    const [first] = part;
    if (!first) return;
    let response;
    try {
      response = await this.#open(part);
    } catch (error) {
      if (!isRefusedBody(error)) throw error;
      // If the defaults are at fault, a request with no runs is refused too.
      if (!this.#areDefaultsAccepted) (await this.#open([])).close();
      this.#areDefaultsAccepted = true;
      if (part.length === 1) {
        yield failure(first.index, error);
      } else {
        yield* this.#runPart(part.slice(0, part.length >> 1));
        yield* this.#runPart(part.slice(part.length >> 1));
      }
      return;
    }
    for await (const line of readEvents<Schemas["BatchLine"]>(response, "done", this.signal)) {
      if (line.type !== "result" && line.type !== "problem") continue;
      const index = part[line.index ?? -1]?.index;
      if (index === undefined) {
        throw new ConnectionFailedError(`the server reported on an unknown run, ${line.index}`);
      }
      if (line.type === "problem") {
        yield failure(index, errorFromProblem(line));
      } else {
        const { type: _type, index: _index, ...fields } = line;
        const result = runResult(fields);
        yield { index, ok: result.ok, result };
      }
    }
  }
}

function checkSource(source: unknown): asserts source is Source<Entry> {
  const isObject = typeof source === "object" && source !== null;
  const isIterable = isObject && (Symbol.iterator in source || Symbol.asyncIterator in source);
  if (!isIterable || source instanceof Uint8Array) {
    throw new TypeError(
      "map takes an iterable of programs, or one program and an iterable of inputs",
    );
  }
}

function lengthOf(source: Source<Entry>): number | undefined {
  if (Array.isArray(source)) return source.length;
  return source instanceof Set ? source.size : undefined;
}

/** With `code`, a string in `source` is a standard input. Without it, a string is a program. */
export async function* runBatch(
  session: Session,
  code: string | undefined,
  source: unknown,
  options: MapOptions = {},
): AsyncGenerator<BatchItem, void> {
  checkSource(source);
  if (Symbol.iterator in options) throw new TypeError("inputs go with one program, as a string");
  const { concurrency, progress = process.stderr.isTTY, signal, ...defaults } = options;
  const batch = new Batch(session, { ...defaults, code }, concurrency, signal);
  const bar = progress === true ? new ProgressBar() : undefined;
  const counts: Progress = { done: 0, failed: 0, total: lengthOf(source) };
  try {
    bar?.show(counts);
    for await (const item of batch.run(source)) {
      counts.done++;
      if (!item.ok) counts.failed++;
      if (typeof progress === "function") progress({ ...counts });
      bar?.hide();
      yield item;
      bar?.show(counts);
    }
  } finally {
    bar?.finish(counts);
  }
}
