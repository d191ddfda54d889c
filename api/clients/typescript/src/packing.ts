// Cuts a source of runs of any length into parts that each fit in one request.

import { unlessAborted } from "./abort.js";

const MAX_RUNS = 2000;
const MAX_BYTES = 4 * 2 ** 20;
/** Large defaults must not reduce each request to one run. */
const MIN_BYTES_FOR_RUNS = 2 ** 20;
/** How long a part's first run waits for an asynchronous source to give more. */
const MAX_WAIT_MS = 500;
const TIMED_OUT = Symbol();

export type Source<T> = Iterable<T> | AsyncIterable<T>;

export interface EncodedRun {
  index: number;
  /** Its JSON, or why it has none. */
  json: string | Error;
}

function encodeOrFail<T>(entry: T, encode: (entry: T) => string): string | Error {
  try {
    return encode(entry);
  } catch (error) {
    return error as Error;
  }
}

async function* readSource<T>(source: Source<T>): AsyncGenerator<T, void> {
  yield* source;
}

async function within<T>(promise: Promise<T>, milliseconds: number): Promise<T | typeof TIMED_OUT> {
  let timer: NodeJS.Timeout | undefined;
  const timeout = new Promise<typeof TIMED_OUT>((resolve) => {
    timer = setTimeout(resolve, Math.max(0, milliseconds), TIMED_OUT);
  });
  return Promise.race([promise, timeout]).finally(() => clearTimeout(timer));
}

/** It takes at most one entry more from `source` than it has yielded. */
export async function* pack<T>(
  source: Source<T>,
  encode: (entry: T) => string,
  sharedBytes: number,
  signal?: AbortSignal,
): AsyncGenerator<EncodedRun[], void> {
  const room = Math.max(MAX_BYTES - sharedBytes, MIN_BYTES_FOR_RUNS);
  const entries = readSource(source);
  let part: EncodedRun[] = [];
  let size = 0;
  let deadline = 0;
  let isWaitingForSource = false;
  const takePart = () => {
    const taken = part;
    part = [];
    size = 0;
    return taken;
  };
  try {
    for (let index = 0; ; index++) {
      signal?.throwIfAborted();
      isWaitingForSource = true;
      const pending = unlessAborted(entries.next(), signal);
      if (part.length > 0 && (await within(pending, deadline - performance.now())) === TIMED_OUT) {
        yield takePart();
      }
      const next = await pending;
      isWaitingForSource = false;
      if (next.done) break;

      const json = encodeOrFail(next.value, encode);
      const bytes = typeof json === "string" ? Buffer.byteLength(json) + 1 : 0;
      if (part.length > 0 && size + bytes > room) yield takePart();
      if (part.length === 0) deadline = performance.now() + MAX_WAIT_MS;
      part.push({ index, json });
      size += bytes;
      if (part.length === MAX_RUNS) yield takePart();
    }
    if (part.length > 0) yield takePart();
  } finally {
    // A source closes only after it has given its pending entry, which may be never.
    const closing = entries.return();
    if (isWaitingForSource) closing.catch(() => {});
    else await closing;
  }
}
