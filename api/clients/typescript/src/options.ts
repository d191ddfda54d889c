// The options of calls. Most are the fields of a request in openapi.json.

import type { Schemas } from "./models.js";

export interface CallOptions {
  /** Aborting makes the call throw the signal's reason. */
  signal?: AbortSignal;
}

export interface FollowOptions extends CallOptions {
  /** The `position` of the last event that you saw. The default is the start. */
  position?: number;
}

export type Policy = Schemas["Policy"];

/** A run's options. In a batch, each run can have its own. */
export interface Run
  extends
    Partial<Omit<Schemas["RunRequest"], "policy" | `stdin${string}` | `files${string}`>>,
    Policy {
  stdin?: string | Uint8Array;
  /** Files to write first, by path. */
  files?: Record<string, string | Uint8Array>;
}

export interface RunOptions extends Omit<Run, "code">, CallOptions {}

export interface SandboxOptions
  extends Omit<Schemas["SandboxRequest"], "policy">, Policy, CallOptions {}

/** A program and its arguments, or a string for `sh -c`. */
export type Command = string | readonly string[];

export interface ProcessOptions extends Omit<Schemas["ProcessRequest"], "command">, CallOptions {}

export interface CellOptions extends Omit<Schemas["CellRequest"], "code">, CallOptions {}

export interface BuildOptions extends Omit<Schemas["BuildRequest"], "files">, CallOptions {
  /** What the build may copy, by path. */
  files?: Record<string, string | Uint8Array>;
  /** The paths in `files` that are programs. */
  executable?: readonly string[];
}
