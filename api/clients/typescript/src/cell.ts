// One piece of code in a context.

import { collectCell } from "./collect.js";
import type { CellEvent } from "./models.js";
import type { CallOptions, FollowOptions } from "./options.js";
import type { CellResult } from "./results.js";
import type { Session } from "./session.js";

/** It runs whether or not anything follows it. */
export class Cell {
  readonly #session: Session;
  readonly #path: { sandbox: string; cell: number };

  constructor(
    session: Session,
    sandbox: string,
    readonly id: number,
  ) {
    this.#session = session;
    this.#path = { sandbox, cell: id };
  }

  /** Its events, up to `finished`. */
  events({ position, signal }: FollowOptions = {}): AsyncGenerator<CellEvent, void> {
    const call = { path: this.#path, query: { position }, signal };
    return this.#session.events("follow_cell", call, "finished");
  }

  wait({ signal }: CallOptions = {}): Promise<CellResult> {
    return collectCell(this.events({ signal }), this.id);
  }

  /** Interrupts it, or cancels it if it is queued. */
  async interrupt({ signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("interrupt_cell", { path: this.#path, signal, isRepeatable: true });
  }
}
