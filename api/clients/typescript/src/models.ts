// The API's objects, under the client's names for them.

import type { components } from "./schema.js";

/** Every schema of openapi.json, with its fields in camelCase. */
export type Schemas = components["schemas"];

export type AuditEvent = Schemas["AuditEvent"];
export type Build = Schemas["Build"];
export type BuiltTemplate = Schemas["BuiltTemplate"];
export type CellError = Schemas["CellError"];
export type ContextInfo = Schemas["Context"];
export type Denial = Schemas["Denial"];
export type Ending = Schemas["Ending"];
export type FileInfo = Schemas["FileInfo"];
export type Key = Schemas["Key"];
export type Language = Schemas["Language"];
export type LifecycleEvent = Schemas["LifecycleLine"];
export type Mount = Schemas["Mount"];
export type NewKey = Schemas["NewKey"];
export type NewWebhook = Schemas["NewWebhook"];
export type ProcessInfo = Schemas["ProcessInfo"];
export type SandboxInfo = Schemas["Sandbox"];
export type SandboxSummary = Schemas["SandboxSummary"];
export type Snapshot = Schemas["Snapshot"];
export type State = Schemas["State"];
export type Template = Schemas["Template"];
export type Usage = Schemas["Usage"];
export type VolumeFileInfo = Schemas["VolumeFileInfo"];
export type VolumeInfo = Schemas["Volume"];
export type Webhook = Schemas["Webhook"];

type StreamLine = Schemas["StreamLine"];
export type EventType = Exclude<StreamLine["type"], "problem">;
/** The events of these types. A later server may send other types too. */
export type Event<Type extends EventType = EventType> = Extract<StreamLine, { type: Type }>;

export type OutputType = "stdout" | "stderr" | "missed";
export type ProcessEvent = Event<"started" | OutputType | "ended">;
export type CellEvent = Event<
  "started" | "began" | OutputType | "display" | "value" | "error" | "finished"
>;
export type WatchEvent = Event<"changed" | "missed">;
export type BuildEvent = Event<"log" | "missed" | "built">;
