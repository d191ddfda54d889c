// The addresses to which a key's lifecycle events are sent.

import type { NewWebhook, Webhook } from "./models.js";
import type { CallOptions } from "./options.js";
import type { Session } from "./session.js";

export class Webhooks {
  readonly #session: Session;

  constructor(session: Session) {
    this.#session = session;
  }

  create(url: string, { signal }: CallOptions = {}): Promise<NewWebhook> {
    return this.#session.call("add_webhook", { json: { url }, signal });
  }

  list({ signal }: CallOptions = {}): AsyncGenerator<Webhook, void> {
    return this.#session.pages("list_webhooks", { signal });
  }

  async remove(id: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("remove_webhook", { path: { webhook: id }, signal });
  }
}
