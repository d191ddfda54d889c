// An interpreter that keeps its state between cells.

import { cleanUp, type Signals, undoIfAborted } from "./abort.js";
import { Cell } from "./cell.js";
import { collectCell } from "./collect.js";
import { ConnectionFailedError } from "./errors.js";
import type { CellEvent } from "./models.js";
import type { CallOptions, CellOptions } from "./options.js";
import { readEvents } from "./responses.js";
import type { CellResult } from "./results.js";
import type { Session } from "./session.js";

/** `await using` closes it at the end of the block. */
export class Context implements AsyncDisposable {
  readonly #session: Session;
  readonly #path: { sandbox: string; context: number };

  constructor(
    session: Session,
    sandbox: string,
    readonly id: number,
  ) {
    this.#session = session;
    this.#path = { sandbox, context: id };
  }

  /** Runs a cell. Aborting interrupts the cell, and the context keeps its state. */
  run(code: string, options?: CellOptions): Promise<CellResult> {
    // A plain response would not tell which cell to interrupt until the cell had ended.
    return collectCell(this.stream(code, options));
  }

  /** Yields a cell's events. Leaving before `finished` interrupts the cell. */
  async *stream(code: string, options: CellOptions = {}): AsyncGenerator<CellEvent, void> {
    const { signal } = options;
    const { cell, events, connection } = await this.#start(code, options);
    const disconnect = () => connection.abort(signal?.reason);
    signal?.addEventListener("abort", disconnect);
    let isFinished = false;
    try {
      signal?.throwIfAborted();
      yield { type: "started", id: cell.id };
      for await (const event of events) {
        isFinished ||= event.type === "finished";
        yield event;
      }
    } finally {
      signal?.removeEventListener("abort", disconnect);
      connection.abort();
      if (!isFinished) await cleanUp((signal) => cell.interrupt({ signal }));
    }
  }

  /** Queues a cell, and doesn't wait for it. */
  async submit(code: string, options: CellOptions = {}): Promise<Cell> {
    const { cell, connection } = await this.#start(code, options);
    connection.abort();
    return cell;
  }

  /** Reads a new cell's stream up to its id. Aborting `connection` closes the stream. */
  #start(code: string, { signal, ...options }: CellOptions) {
    const call = { path: this.#path, json: { ...options, code } };
    const start = async (signals: Signals) => {
      const response = await this.#session.openStream("run_cell", { ...call, ...signals });
      const connection = new AbortController();
      signals.disconnect?.addEventListener("abort", () => connection.abort());
      const events = readEvents<CellEvent>(response, "finished", connection.signal);
      for (;;) {
        const { done, value: event } = await events.next();
        if (done) throw new ConnectionFailedError("the stream ended before the cell had an id");
        if (event.type !== "started") continue;
        return { cell: new Cell(this.#session, this.#path.sandbox, event.id), events, connection };
      }
    };
    return undoIfAborted(signal, start, ({ cell, connection }, signal) => {
      connection.abort();
      return cell.interrupt({ signal });
    });
  }

  /** Interrupts whichever cell is running. */
  async interrupt({ signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("interrupt_context", { path: this.#path, signal });
  }

  /** Gives it a new interpreter, with none of the state. */
  async restart({ signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("restart_context", { path: this.#path, signal });
  }

  /** Ends it, and kills all that it started. */
  async close({ signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("close_context", { path: this.#path, signal });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return cleanUp((signal) => this.close({ signal }));
  }
}
