/// <reference lib="esnext.disposable" preserve="true" />
/// <reference types="node" preserve="true" />

export type { AllSandboxes } from "./admin.js";
export type { BatchItem, MapOptions } from "./batch.js";
export type { Builds } from "./builds.js";
export type { Cell } from "./cell.js";
export { Client } from "./client.js";
export type { Context } from "./context.js";
export type { ContextOptions, Contexts } from "./contexts.js";
export {
  BusyError,
  ConfigurationError,
  ConflictError,
  ConnectionFailedError,
  DiskFullError,
  ForbiddenError,
  InternalError,
  InvalidError,
  LostError,
  MethodNotAllowedError,
  NotFoundError,
  PausedError,
  PortClosedError,
  ProblemError,
  SpaceletError,
  TooLargeError,
  UnauthorizedError,
  UnavailableError,
} from "./errors.js";
export type { FileOptions, Files } from "./files.js";
export type { Content } from "./http.js";
export type { Keys } from "./keys.js";
export type * from "./models.js";
export type * from "./options.js";
export type { PortRequestOptions, PortResponse, Ports } from "./ports.js";
export type { Process, Processes } from "./processes.js";
export type { Progress } from "./progress.js";
export type { CellResult, ExecResult, Forms, RunResult } from "./results.js";
export type { RunEvent } from "./runs.js";
export { type CodeOptions, Sandbox, type Sandboxes } from "./sandbox.js";
export type { ClientOptions } from "./settings.js";
export { map, run, stream } from "./shortcuts.js";
export type { Snapshots } from "./snapshots.js";
export type { Templates } from "./templates.js";
export type { VolumeFiles, Volumes } from "./volumes.js";
export type { Watch } from "./watch.js";
export type { Webhooks } from "./webhooks.js";
