// The progress of a batch, and its bar.

export interface Progress {
  done: number;
  /** How many of those are not `ok`. */
  failed: number;
  /** Undefined if the source doesn't tell its length. */
  total: number | undefined;
}

const BAR_WIDTH = 20;
const LOG_INTERVAL_MS = 10_000;
const CLEAR_LINE = "\r\x1b[K";

/** One line on standard error. Where that is not a terminal, it is a new line now and then. */
export class ProgressBar {
  readonly #startedAt = performance.now();
  #loggedAt = this.#startedAt;

  show(progress: Progress): void {
    if (process.stderr.isTTY) {
      process.stderr.write(CLEAR_LINE + this.#describe(progress));
    } else if (performance.now() - this.#loggedAt >= LOG_INTERVAL_MS) {
      this.#loggedAt = performance.now();
      process.stderr.write(`${this.#describe(progress)}\n`);
    }
  }

  /** Clears the line for what the program prints. */
  hide(): void {
    if (process.stderr.isTTY) process.stderr.write(CLEAR_LINE);
  }

  finish(progress: Progress): void {
    this.hide();
    process.stderr.write(`${this.#describe(progress)}\n`);
  }

  #describe({ done, failed, total }: Progress): string {
    const filled = total ? Math.min(BAR_WIDTH, Math.floor((BAR_WIDTH * done) / total)) : 0;
    const count = total ? `[${"#".repeat(filled).padEnd(BAR_WIDTH)}] ${done}/${total}` : done;
    const failures = failed > 0 ? `, ${failed} failed` : "";
    const rate = (1000 * done) / (performance.now() - this.#startedAt);
    return `${count} runs${failures}, ${rate.toFixed(1)}/s`;
  }
}
