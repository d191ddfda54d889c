// A sandbox that lasts over many calls.

import { undoIfAborted } from "./abort.js";
import { processBody, withPolicy } from "./bodies.js";
import { collectCell } from "./collect.js";
import { Contexts, type KnownContexts } from "./contexts.js";
import { NotFoundError, ProblemError } from "./errors.js";
import { Files } from "./files.js";
import type {
  AuditEvent,
  CellEvent,
  Language,
  ProcessEvent,
  SandboxInfo,
  Schemas,
  Snapshot,
  State,
  Usage,
} from "./models.js";
import type {
  CallOptions,
  CellOptions,
  Command,
  Policy,
  ProcessOptions,
  SandboxOptions,
} from "./options.js";
import { Ports } from "./ports.js";
import { Processes } from "./processes.js";
import { type CellResult, type ExecResult, execResult } from "./results.js";
import { Session } from "./session.js";
import { readSettings } from "./settings.js";

export interface CodeOptions extends CellOptions {
  /** The default is `python`. */
  language?: Language;
}

/** A tuple for a small literal count, so that `const [a, b] = await box.fork(2)` is typed. */
type Forks<Count extends number, Found extends Sandbox[] = []> = Found["length"] extends Count
  ? number extends Count
    ? Sandbox[]
    : Found
  : Found["length"] extends 16
    ? Sandbox[]
    : Forks<Count, [...Found, Sandbox]>;

/** It lasts until `remove` or its timeout. `await using` removes it at the end of the block. */
export class Sandbox implements AsyncDisposable {
  readonly id: string;
  readonly files: Files;
  readonly processes: Processes;
  readonly contexts: Contexts;
  readonly #session: Session;
  readonly #path: { sandbox: string };
  readonly #knownContexts: KnownContexts;
  #info: SandboxInfo;

  /** Starts a sandbox on the server that the environment names. */
  static async create(options?: SandboxOptions): Promise<Sandbox> {
    return new Sandboxes(new Session(readSettings({}))).create(options);
  }

  /** Finds a sandbox on the server that the environment names. */
  static async connect(id: string, options?: CallOptions): Promise<Sandbox> {
    return new Sandboxes(new Session(readSettings({}))).get(id, options);
  }

  /** Use `Sandbox.create` or `client.sandboxes.create` instead. */
  constructor(session: Session, info: SandboxInfo, separateContexts: Iterable<number> = []) {
    if (!(session instanceof Session)) {
      throw new TypeError("start a sandbox with `await Sandbox.create()`, not with `new`");
    }
    this.#session = session;
    this.#path = { sandbox: info.id };
    this.#knownContexts = { defaults: new Map(), separate: new Set(separateContexts) };
    this.#info = info;
    this.id = info.id;
    this.files = new Files(session, info.id);
    this.processes = new Processes(session, info.id);
    this.contexts = new Contexts(session, info.id, this.#knownContexts);
  }

  /** Its description as last seen. `refresh` fetches a new one. */
  get info(): SandboxInfo {
    return this.#info;
  }

  get ports(): Ports {
    return new Ports(this.#session, this.#info);
  }

  /** Runs a process to its end. Aborting kills it. */
  async exec(command: Command, { signal, ...options }: ProcessOptions = {}): Promise<ExecResult> {
    const json = processBody(command, options);
    return execResult(await this.#session.call("exec", { path: this.#path, json, signal }));
  }

  /** Yields a process's output as it comes, and then `ended`. Leaving earlier kills it. */
  streamExec(
    command: Command,
    { signal, ...options }: ProcessOptions = {},
  ): AsyncGenerator<ProcessEvent, void> {
    const json = processBody(command, options);
    return this.#session.events("exec", { path: this.#path, json, signal }, "ended");
  }

  /** Runs a cell, as in a notebook. Its variables stay for the next. Aborting interrupts it. */
  runCode(code: string, options?: CodeOptions): Promise<CellResult> {
    return collectCell(this.streamCode(code, options));
  }

  /** Yields a cell's events, up to `finished`. Leaving earlier interrupts it. */
  async *streamCode(
    code: string,
    { language = "python", ...options }: CodeOptions = {},
  ): AsyncGenerator<CellEvent, void> {
    const { defaults } = this.#knownContexts;
    const context = await this.contexts.default(language, options);
    try {
      for await (const event of context.stream(code, options)) {
        const hasDied = event.type === "finished" && event.status === "interpreter_died";
        if (hasDied) defaults.delete(language);
        yield event;
      }
    } catch (error) {
      // The next call looks for a context again, in case this one is gone.
      if (error instanceof ProblemError) defaults.delete(language);
      throw error;
    }
  }

  /** Starts copies with its memory, processes and files. Each must be removed on its own. */
  async fork<Count extends number = 1>(
    count?: Count,
    { signal, ...options }: Omit<Schemas["ForkRequest"], "count"> & CallOptions = {},
  ): Promise<Forks<Count>> {
    const call = { path: this.#path, json: { ...options, count } };
    const forks = await undoIfAborted(
      signal,
      async (signals) => {
        const { items } = await this.#session.call("fork_sandbox", { ...call, ...signals });
        return items.map((info) => new Sandbox(this.#session, info, this.#knownContexts.separate));
      },
      (forks, signal) => Promise.all(forks.map((fork) => fork.remove({ signal }))),
    );
    return forks as Forks<Count>;
  }

  /** Saves a copy, whose id or name serves as a `template` and for `rollback`. */
  snapshot(name?: string, { signal }: CallOptions = {}): Promise<Snapshot> {
    return this.#session.call("take_snapshot", { path: this.#path, json: { name }, signal });
  }

  /** Goes back to one of its snapshots, by default the latest. */
  rollback(snapshot?: string, { signal }: CallOptions = {}): Promise<SandboxInfo> {
    const call = { path: this.#path, json: { snapshot }, signal };
    return this.#replaceGuest(this.#session.call("roll_back_sandbox", call));
  }

  pause({ signal }: CallOptions = {}): Promise<SandboxInfo> {
    return this.#keepInfo(this.#session.call("pause_sandbox", { path: this.#path, signal }));
  }

  /** A lost sandbox needs `recover` or `rollback`. */
  resume({ signal, ...json }: Schemas["ResumeRequest"] & CallOptions = {}): Promise<SandboxInfo> {
    const call = { path: this.#path, json, signal };
    return this.#replaceGuest(this.#session.call("resume_sandbox", call));
  }

  refresh({ signal }: CallOptions = {}): Promise<SandboxInfo> {
    return this.#keepInfo(this.#session.call("get_sandbox", { path: this.#path, signal }));
  }

  /** A new timeout counts from now. */
  update({ signal, ...json }: Schemas["SandboxChange"] & CallOptions): Promise<SandboxInfo> {
    return this.#keepInfo(this.#session.call("update_sandbox", { path: this.#path, json, signal }));
  }

  /** Replaces the whole network policy. */
  setPolicy({ signal, ...json }: Policy & CallOptions): Promise<SandboxInfo> {
    return this.#keepInfo(this.#session.call("set_policy", { path: this.#path, json, signal }));
  }

  usage({ signal }: CallOptions = {}): Promise<Usage> {
    return this.#session.call("get_usage", { path: this.#path, signal });
  }

  /** Its latest 1,000 network events, oldest first. */
  audit({ signal }: CallOptions = {}): AsyncGenerator<AuditEvent, void> {
    return this.#session.pages("list_audit_events", { path: this.#path, signal });
  }

  /** Ends it, and deletes all but its snapshots. It is no error if the sandbox is gone already. */
  async remove({ signal }: CallOptions = {}): Promise<void> {
    try {
      await this.#session.call("remove_sandbox", { path: this.#path, signal, isRepeatable: true });
    } catch (error) {
      if (!(error instanceof NotFoundError)) throw error;
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.remove();
  }

  async #keepInfo(request: Promise<SandboxInfo>): Promise<SandboxInfo> {
    this.#info = await request;
    return this.#info;
  }

  /** For a request after which the guest may have other contexts. */
  #replaceGuest(request: Promise<SandboxInfo>): Promise<SandboxInfo> {
    return this.#keepInfo(request).finally(() => this.#knownContexts.defaults.clear());
  }
}

export class Sandboxes {
  readonly #session: Session;

  constructor(session: Session) {
    this.#session = session;
  }

  async create({ signal, ...options }: SandboxOptions = {}): Promise<Sandbox> {
    const json = withPolicy(options);
    return undoIfAborted(
      signal,
      async (signals) => {
        const info = await this.#session.call("create_sandbox", { json, ...signals });
        return new Sandbox(this.#session, info);
      },
      (sandbox, signal) => sandbox.remove({ signal }),
    );
  }

  async get(id: string, { signal }: CallOptions = {}): Promise<Sandbox> {
    const info = await this.#session.call("get_sandbox", { path: { sandbox: id }, signal });
    return new Sandbox(this.#session, info);
  }

  async *list(state?: State, { signal }: CallOptions = {}): AsyncGenerator<Sandbox, void> {
    for await (const info of this.#session.pages("list_sandboxes", { query: { state }, signal })) {
      yield new Sandbox(this.#session, info);
    }
  }
}
