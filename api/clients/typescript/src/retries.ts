// Decides whether a failed request is sent again, and when.

import { ConnectionFailedError, ProblemError } from "./errors.js";
import { NoResponseError } from "./http.js";

/** Failures other than a 429 seldom pass soon, so they get few retries. */
const MAX_RETRIES_AFTER_FAULTS = 3;
const FIRST_DELAY_SECONDS = 0.25;
const GATEWAY_STATUSES = [502, 503, 504];

/** Reads a `Retry-After`, which is a number of seconds or a date. */
export function parseRetryAfter(header: string | undefined): number | undefined {
  if (header === undefined) return undefined;
  if (/^\d+(\.\d+)?$/.test(header)) return Number(header);
  const date = Date.parse(header);
  return Number.isNaN(date) ? undefined : Math.max(0, (date - Date.now()) / 1000);
}

/** The retries of one call. */
export class Retries {
  #faults = 0;
  #deadline: number | undefined;

  constructor(
    private readonly maxSeconds: number,
    /** Whether it does no harm if the server gets the request twice. */
    private readonly isRepeatable: boolean,
  ) {}

  /** The seconds to wait before the next attempt, or undefined if there is to be none. */
  delayAfter(error: unknown): number | undefined {
    const isBusy = error instanceof ProblemError && error.status === 429;
    if (!isBusy && (!this.#isPassingFault(error) || ++this.#faults > MAX_RETRIES_AFTER_FAULTS)) {
      return undefined;
    }
    const now = performance.now() / 1000;
    this.#deadline ??= now + this.maxSeconds;
    const backoff = FIRST_DELAY_SECONDS * 2 ** Math.max(0, this.#faults - 1);
    const asked = error instanceof ProblemError ? error.retryAfterSeconds : undefined;
    // The random part keeps clients that were refused together from returning together.
    const delay = Math.max(asked ?? 0, backoff) + Math.random() * FIRST_DELAY_SECONDS;
    return now + delay < this.#deadline ? delay : undefined;
  }

  #isPassingFault(error: unknown): boolean {
    if (error instanceof NoResponseError && !error.wasConnected) return true;
    if (error instanceof ConnectionFailedError) return this.isRepeatable;
    return (
      error instanceof ProblemError && this.isRepeatable && GATEWAY_STATUSES.includes(error.status)
    );
  }
}
