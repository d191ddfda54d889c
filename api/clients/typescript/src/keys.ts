// API keys, which only a server's first key can manage.

import type { Key, NewKey, Schemas } from "./models.js";
import type { CallOptions } from "./options.js";
import type { Session } from "./session.js";

export class Keys {
  readonly #session: Session;

  constructor(session: Session) {
    this.#session = session;
  }

  create(
    name: string,
    { signal, ...options }: Omit<Schemas["KeyRequest"], "name"> & CallOptions = {},
  ): Promise<NewKey> {
    return this.#session.call("add_key", { json: { ...options, name }, signal });
  }

  list({ signal }: CallOptions = {}): AsyncGenerator<Key, void> {
    return this.#session.pages("list_keys", { signal });
  }

  /** The client's own key, with its usage. Any key may ask. */
  own({ signal }: CallOptions = {}): Promise<Key> {
    return this.#session.call("get_own_key", { signal });
  }

  update(id: string, { signal, ...json }: Schemas["KeyChange"] & CallOptions): Promise<Key> {
    return this.#session.call("update_key", { path: { key: id }, json, signal });
  }

  /** Gives it a new secret. A revoked key is valid again. */
  rotate(id: string, { signal }: CallOptions = {}): Promise<NewKey> {
    return this.#session.call("rotate_key", { path: { key: id }, signal });
  }

  /** Ends its access, and keeps what it owns. */
  async revoke(id: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("revoke_key", { path: { key: id }, signal });
  }

  /** Deletes it with its sandboxes, snapshots and volumes. */
  async purge(id: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("purge_key", { path: { key: id }, signal });
  }
}
