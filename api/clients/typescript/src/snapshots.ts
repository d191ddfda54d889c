// Saved copies of sandboxes.

import type { Snapshot } from "./models.js";
import type { CallOptions } from "./options.js";
import type { Session } from "./session.js";

/** `sandbox.snapshot` takes one. Its name serves wherever its id does. */
export class Snapshots {
  readonly #session: Session;

  constructor(session: Session) {
    this.#session = session;
  }

  list({ signal }: CallOptions = {}): AsyncGenerator<Snapshot, void> {
    return this.#session.pages("list_snapshots", { signal });
  }

  get(snapshot: string, { signal }: CallOptions = {}): Promise<Snapshot> {
    return this.#session.call("get_snapshot", { path: { snapshot }, signal });
  }

  async remove(snapshot: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("remove_snapshot", { path: { snapshot }, signal });
  }
}
