// Builds of templates, which go on whether or not anything follows them.

import { undoIfAborted } from "./abort.js";
import { buildBody } from "./bodies.js";
import type { Build, BuildEvent } from "./models.js";
import type { BuildOptions, CallOptions, FollowOptions } from "./options.js";
import type { Session } from "./session.js";

export class Builds {
  readonly #session: Session;

  constructor(session: Session) {
    this.#session = session;
  }

  async start(template: string, { signal, ...options }: BuildOptions): Promise<Build> {
    const call = { path: { template }, json: buildBody(options) };
    return undoIfAborted(
      signal,
      (signals) => this.#session.call("start_build", { ...call, ...signals }),
      (build, signal) => this.cancel(build.id, { signal }),
    );
  }

  list({ signal }: CallOptions = {}): AsyncGenerator<Build, void> {
    return this.#session.pages("list_builds", { signal });
  }

  get(id: string, { signal }: CallOptions = {}): Promise<Build> {
    return this.#session.call("get_build", { path: { build: id }, signal });
  }

  /** Yields each `log` line, and then `built`. It throws if the build fails. */
  events(id: string, { position, signal }: FollowOptions = {}): AsyncGenerator<BuildEvent, void> {
    const call = { path: { build: id }, query: { position }, signal };
    return this.#session.events("follow_build", call, "built");
  }

  /** Returns when the build has ended, which may be in success. */
  cancel(id: string, { signal }: CallOptions = {}): Promise<Build> {
    return this.#session.call("cancel_build", { path: { build: id }, signal });
  }
}
