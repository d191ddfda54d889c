// All of one server's API.

import { AllSandboxes } from "./admin.js";
import { type BatchItem, type Entry, type MapOptions, runBatch } from "./batch.js";
import { Builds } from "./builds.js";
import { Keys } from "./keys.js";
import type { LifecycleEvent } from "./models.js";
import type { FollowOptions, Run, RunOptions } from "./options.js";
import type { Source } from "./packing.js";
import type { RunResult } from "./results.js";
import { type RunEvent, runOnce, streamRun } from "./runs.js";
import { Sandboxes } from "./sandbox.js";
import { Session } from "./session.js";
import { type ClientOptions, readSettings } from "./settings.js";
import { Snapshots } from "./snapshots.js";
import { Templates } from "./templates.js";
import { Volumes } from "./volumes.js";
import { Webhooks } from "./webhooks.js";

export type MapArguments =
  | [programs: Source<string | Run> & object, options?: MapOptions]
  | [code: string, inputs: Source<Entry> & object, options?: MapOptions];

/** It needs no closing: all clients share one pool of connections, which never delays an exit. */
export class Client {
  readonly sandboxes: Sandboxes;
  readonly snapshots: Snapshots;
  readonly templates: Templates;
  readonly builds: Builds;
  readonly volumes: Volumes;
  readonly keys: Keys;
  readonly allSandboxes: AllSandboxes;
  readonly webhooks: Webhooks;
  readonly #session: Session;

  constructor(options: ClientOptions = {}) {
    const session = new Session(readSettings(options));
    this.#session = session;
    this.sandboxes = new Sandboxes(session);
    this.snapshots = new Snapshots(session);
    this.templates = new Templates(session);
    this.builds = new Builds(session);
    this.volumes = new Volumes(session);
    this.keys = new Keys(session);
    this.allSandboxes = new AllSandboxes(session);
    this.webhooks = new Webhooks(session);
  }

  /** Yields the changes in sandboxes' lives after `position`, or else from the first iteration on. */
  events({ position, allKeys, signal }: FollowOptions & { allKeys?: boolean } = {}): AsyncGenerator<
    LifecycleEvent,
    void
  > {
    const call = { query: { position, all_keys: allKeys }, signal };
    return this.#session.events("follow_events", call, undefined);
  }

  /** Runs a program in a fresh sandbox. A program that fails gives a result too. */
  run(code: string, options: RunOptions = {}): Promise<RunResult> {
    return runOnce(this.#session, code, options);
  }

  /** Yields a program's output as it comes, and then its `result`. Leaving earlier ends the run. */
  stream(code: string, options: RunOptions = {}): AsyncGenerator<RunEvent, void> {
    return streamRun(this.#session, code, options);
  }

  /**
   * Runs many programs, or one program with many inputs, each from a clean state. Items come as
   * their runs end. Nothing runs until you iterate, and leaving the iterator ends all the runs.
   */
  map(...args: MapArguments): AsyncGenerator<BatchItem, void> {
    if (typeof args[0] === "string") return runBatch(this.#session, args[0], args[1], args[2]);
    return runBatch(this.#session, undefined, args[0], args[1] as MapOptions | undefined);
  }
}
