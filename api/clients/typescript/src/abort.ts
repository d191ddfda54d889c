// Stops the work that a server would go on with after its client has left.

/** How long an aborted request may take to say what it started. */
const ANSWER_TIMEOUT_MS = 60_000;
const CLEANUP_TIMEOUT_MS = 10_000;

export interface Signals {
  /** Aborts the call. */
  signal?: AbortSignal;
  /** If set, a request that has been sent is cut off by this, and `signal` only stops retries. */
  disconnect?: AbortSignal;
}

/** Settles as `promise` does, unless `signal` aborts first. */
export function unlessAborted<T>(promise: Promise<T>, signal?: AbortSignal): Promise<T> {
  if (!signal) return promise;
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal.reason);
    if (signal.aborted) abort();
    signal.addEventListener("abort", abort);
    promise.then(resolve, reject).finally(() => signal.removeEventListener("abort", abort));
  });
}

/** Does `work` for a bounded time. Its failure is dropped, since it would hide the caller's own. */
export async function cleanUp(work: (signal: AbortSignal) => Promise<unknown>): Promise<void> {
  await work(AbortSignal.timeout(CLEANUP_TIMEOUT_MS)).catch(() => {});
}

/** An abort throws at once. The request goes on in the background, and its result is then undone. */
export async function undoIfAborted<T>(
  signal: AbortSignal | undefined,
  start: (signals: Signals) => Promise<T>,
  undo: (started: T, signal: AbortSignal) => Promise<unknown>,
): Promise<T> {
  if (!signal) return start({});
  const connection = new AbortController();
  const starting = start({ signal, disconnect: connection.signal });
  try {
    return await unlessAborted(starting, signal);
  } catch (error) {
    const timer = setTimeout(() => connection.abort(), ANSWER_TIMEOUT_MS);
    starting
      .finally(() => clearTimeout(timer))
      .then((started) => cleanUp((limit) => undo(started, limit)))
      .catch(() => {});
    throw error;
  }
}
