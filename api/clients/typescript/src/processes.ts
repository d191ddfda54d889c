// Processes and terminals that outlive the call that starts them.

import { cleanUp, undoIfAborted } from "./abort.js";
import { processBody } from "./bodies.js";
import { collectProcess } from "./collect.js";
import type { Content } from "./http.js";
import type { Ending, ProcessEvent, ProcessInfo, Schemas } from "./models.js";
import type { CallOptions, Command, FollowOptions, ProcessOptions } from "./options.js";
import type { ExecResult } from "./results.js";
import type { Session } from "./session.js";

/** It runs whether or not anything follows it. `await using` kills it at the end of the block. */
export class Process implements AsyncDisposable {
  readonly id: number;
  /** Its number in the guest. */
  readonly pid: number;
  readonly #session: Session;
  readonly #path: { sandbox: string; process: number };

  constructor(session: Session, sandbox: string, { id, pid }: Schemas["Process"]) {
    this.id = id;
    this.pid = pid;
    this.#session = session;
    this.#path = { sandbox, process: id };
  }

  /** Its output, and then `ended`. */
  events({ position, signal }: FollowOptions = {}): AsyncGenerator<ProcessEvent, void> {
    const call = { path: this.#path, query: { position }, signal };
    return this.#session.events("follow_process", call, "ended");
  }

  wait({ signal }: CallOptions = {}): Promise<ExecResult> {
    return collectProcess(this.events({ signal }));
  }

  /** How it ended, or null while it runs. */
  async poll({ signal }: CallOptions = {}): Promise<Ending | null> {
    return (await this.#session.call("get_process", { path: this.#path, signal })).ended ?? null;
  }

  /** It needs `openInput` or a `terminal`. On a terminal, `close` types Ctrl-D. */
  async write(content: Content, options: CallOptions & { close?: boolean } = {}): Promise<void> {
    const { close, signal } = options;
    await this.#session.call("write_input", {
      path: this.#path,
      query: { close },
      content,
      signal,
    });
  }

  /** Sends its group the signal that has this number on Linux. */
  async signal(number: number, { signal }: CallOptions = {}): Promise<void> {
    const json = { signal: number };
    await this.#session.call("signal_process", { path: this.#path, json, signal });
  }

  async resize(columns: number, rows: number, { signal }: CallOptions = {}): Promise<void> {
    const json = { columns, rows };
    await this.#session.call("resize_terminal", { path: this.#path, json, signal });
  }

  /** Kills it and all that it started. */
  async kill({ signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("kill_process", { path: this.#path, signal });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return cleanUp((signal) => this.kill({ signal }));
  }
}

export class Processes {
  readonly #session: Session;
  readonly #sandbox: string;

  constructor(session: Session, sandbox: string) {
    this.#session = session;
    this.#sandbox = sandbox;
  }

  async start(command: Command, { signal, ...options }: ProcessOptions = {}): Promise<Process> {
    const call = { path: { sandbox: this.#sandbox }, json: processBody(command, options) };
    return undoIfAborted(
      signal,
      async (signals) => {
        const started = await this.#session.call("start_process", { ...call, ...signals });
        return new Process(this.#session, this.#sandbox, started);
      },
      (started, signal) => started.kill({ signal }),
    );
  }

  async get(id: number, { signal }: CallOptions = {}): Promise<Process> {
    const path = { sandbox: this.#sandbox, process: id };
    const found = await this.#session.call("get_process", { path, signal });
    return new Process(this.#session, this.#sandbox, found);
  }

  /** Those that are running. */
  list({ signal }: CallOptions = {}): AsyncGenerator<ProcessInfo, void> {
    return this.#session.pages("list_processes", { path: { sandbox: this.#sandbox }, signal });
  }
}
