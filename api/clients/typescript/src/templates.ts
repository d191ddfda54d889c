// What sandboxes start from.

import { cleanUp } from "./abort.js";
import { Builds } from "./builds.js";
import { SpaceletError } from "./errors.js";
import type { BuiltTemplate, Template } from "./models.js";
import type { BuildOptions, CallOptions } from "./options.js";
import type { Session } from "./session.js";

const MAX_LOG_LINES = 1000;

export class Templates {
  readonly #session: Session;

  constructor(session: Session) {
    this.#session = session;
  }

  list({ signal }: CallOptions = {}): AsyncGenerator<Template, void> {
    return this.#session.pages("list_templates", { signal });
  }

  /** Builds a template, and waits for the end. Aborting cancels the build. */
  async build(name: string, options: BuildOptions): Promise<BuiltTemplate> {
    const { signal } = options;
    const builds = new Builds(this.#session);
    const { id } = await builds.start(name, options);
    const log: string[] = [];
    try {
      for await (const event of builds.events(id, { signal })) {
        if (event.type === "log" && log.push(event.text) > MAX_LOG_LINES) log.shift();
      }
    } finally {
      if (signal?.aborted) await cleanUp((signal) => builds.cancel(id, { signal }));
    }
    for await (const template of this.list({ signal })) {
      if (template.name === name) return { ...template, log };
    }
    throw new SpaceletError(`the template ${name} was removed just after its build`);
  }

  /** Sets the ids of the other keys that may use it. `*` stands for all. */
  share(name: string, keys: string[], { signal }: CallOptions = {}): Promise<Template> {
    const json = { sharedWith: keys };
    return this.#session.call("share_template", { path: { template: name }, json, signal });
  }

  async remove(name: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("remove_template", { path: { template: name }, signal });
  }
}
