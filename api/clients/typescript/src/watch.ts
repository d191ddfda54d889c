// The changes in a guest's directory.

import { cleanUp } from "./abort.js";
import type { WatchEvent } from "./models.js";
import type { CallOptions, FollowOptions } from "./options.js";
import type { Session } from "./session.js";

/** Records changes until it is stopped, which `await using` does at the end of the block. */
export class Watch implements AsyncDisposable {
  readonly #session: Session;
  readonly #path: { sandbox: string; watch: number };

  constructor(
    session: Session,
    sandbox: string,
    readonly id: number,
  ) {
    this.#session = session;
    this.#path = { sandbox, watch: id };
  }

  /** Leaving the iterator doesn't stop the watch. */
  events({ position, signal }: FollowOptions = {}): AsyncGenerator<WatchEvent, void> {
    const call = { path: this.#path, query: { position }, signal };
    return this.#session.events("follow_watch", call, undefined);
  }

  async stop({ signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("stop_watch", { path: this.#path, signal });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return cleanUp((signal) => this.stop({ signal }));
  }
}
