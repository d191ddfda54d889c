// Every key's sandboxes, for the first key and admin keys.

import type { SandboxSummary, State } from "./models.js";
import type { CallOptions } from "./options.js";
import type { Session } from "./session.js";

export class AllSandboxes {
  readonly #session: Session;

  constructor(session: Session) {
    this.#session = session;
  }

  list({ signal, ...query }: { key?: string; state?: State } & CallOptions = {}): AsyncGenerator<
    SandboxSummary,
    void
  > {
    return this.#session.pages("list_all_sandboxes", { query, signal });
  }

  get(id: string, { signal }: CallOptions = {}): Promise<SandboxSummary> {
    return this.#session.call("get_any_sandbox", { path: { sandbox: id }, signal });
  }

  pause(id: string, { signal }: CallOptions = {}): Promise<SandboxSummary> {
    return this.#session.call("pause_any_sandbox", { path: { sandbox: id }, signal });
  }

  async remove(id: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("remove_any_sandbox", { path: { sandbox: id }, signal });
  }
}
