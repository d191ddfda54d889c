// A sandbox's contexts, and the choice of a default one for each language.

import { type Signals, undoIfAborted, unlessAborted } from "./abort.js";
import { Cell } from "./cell.js";
import { Context } from "./context.js";
import type { ContextInfo, Language, Schemas } from "./models.js";
import type { CallOptions } from "./options.js";
import type { Session } from "./session.js";

export interface ContextOptions extends Omit<Schemas["ContextRequest"], "language">, CallOptions {}

/** What a client remembers of a sandbox's contexts. */
export interface KnownContexts {
  defaults: Map<Language, Promise<Context>>;
  /** The ids of those from `create`, which never become a default. */
  separate: Set<number>;
}

export class Contexts {
  readonly #session: Session;
  readonly #path: { sandbox: string };
  readonly #known: KnownContexts;
  #queue: Promise<unknown> = Promise.resolve();

  constructor(session: Session, sandbox: string, known: KnownContexts) {
    this.#session = session;
    this.#path = { sandbox };
    this.#known = known;
  }

  /** Starts a context apart from the one that `runCode` uses. */
  create(language: Language = "python", options: ContextOptions = {}): Promise<Context> {
    const { signal, ...fields } = options;
    const start = async (signals: Signals) => {
      const context = await this.#create({ ...fields, language }, signals);
      this.#known.separate.add(context.id);
      return context;
    };
    return undoIfAborted(
      signal,
      (signals) => this.#inOrder(() => start(signals)),
      (context, signal) => context.close({ signal }),
    );
  }

  get(id: number): Context {
    return new Context(this.#session, this.#path.sandbox, id);
  }

  cell(id: number): Cell {
    return new Cell(this.#session, this.#path.sandbox, id);
  }

  list({ signal }: CallOptions = {}): AsyncGenerator<ContextInfo, void> {
    return this.#session.pages("list_contexts", { path: this.#path, signal });
  }

  /**
   * The context that `runCode` uses: the language's oldest, except for those from this object's
   * `create`. A fork, or a client that connects later, therefore finds the same variables.
   */
  async default(language: Language = "python", { signal }: CallOptions = {}): Promise<Context> {
    signal?.throwIfAborted();
    const { defaults } = this.#known;
    let context = defaults.get(language);
    if (!context) {
      // Other calls may share the search, so this call's signal doesn't end it.
      context = this.#inOrder(() => this.#findOrCreate(language));
      defaults.set(language, context);
      context.catch(() => defaults.delete(language));
    }
    return unlessAborted(context, signal);
  }

  /** Keeps a search from finding a context whose `create` has not returned yet. */
  #inOrder(work: () => Promise<Context>): Promise<Context> {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => {});
    return result;
  }

  async #findOrCreate(language: Language): Promise<Context> {
    for await (const info of this.list()) {
      if (info.language !== language || this.#known.separate.has(info.id)) continue;
      const context = this.get(info.id);
      if (!info.alive) await context.restart();
      return context;
    }
    const context = await this.#create({ language }, {});
    // A rollback can free an id for use again.
    this.#known.separate.delete(context.id);
    return context;
  }

  async #create(json: Schemas["ContextRequest"], signals: Signals): Promise<Context> {
    const call = { path: this.#path, json, ...signals };
    return this.get((await this.#session.call("create_context", call)).id);
  }
}
