// How runs, processes and cells ended: the server's objects, with a few fields derived from them.

import type { Denial, Schemas } from "./models.js";

interface Summary {
  /** Whether the program exited with 0, or the cell succeeded. */
  readonly ok: boolean;
  /** The output and whatever went wrong, as one text for a person or a model. */
  readonly text: string;
}

interface ExactOutput {
  readonly stdoutBytes: Buffer;
  readonly stderrBytes: Buffer;
}

export type ExecResult = Schemas["ExecResult"] & Summary & ExactOutput;

export type RunResult = Omit<Schemas["RunResult"], "files"> &
  ExecResult & {
    /** The new and changed files that match `outputs`. The guest chose their paths. */
    files: Record<string, Buffer>;
  };

/** One value by media type. Text, JSON, XML and JavaScript are text, and all others base64. */
export interface Forms {
  [mediaType: `${string}/${string}`]: string | undefined;
  readonly text: string | undefined;
  /** As the guest wrote it, with any scripts. */
  readonly html: string | undefined;
  readonly png: Buffer | undefined;
  /** The decoded value of a list or a dictionary. */
  readonly json: unknown;
}

export interface CellResult extends Omit<Schemas["CellResult"], "displays" | "value">, Summary {
  /** What it displayed, such as charts. */
  displays: Forms[];
  /** The value of its last expression. */
  value: Forms | null;
}

/** Adds fields that are computed when read, and that printing and JSON leave out. */
function withGetters<Base extends object, Extra>(
  base: Base,
  getters: { [Name in keyof Extra]: () => Extra[Name] },
): Base & Extra {
  for (const [name, get] of Object.entries<() => unknown>(getters)) {
    Object.defineProperty(base, name, { get, enumerable: false });
  }
  return base as Base & Extra;
}

/** The server adds base64 to output that is not UTF-8. */
export function exactBytes(text: string, base64: string | null | undefined): Buffer {
  return base64 ? Buffer.from(base64, "base64") : Buffer.from(text);
}

function joinLines(parts: (string | false | null | undefined)[]): string {
  return parts.flatMap((part) => (part ? [part.replace(/\n$/, "")] : [])).join("\n");
}

function notes(result: { denied: Denial[]; truncated: boolean }): string {
  return joinLines([
    ...result.denied.map((denial) => `[no connection to ${denial.destination}: ${denial.reason}]`),
    result.truncated && "[output was dropped]",
  ]);
}

export function execResult<Fields extends Schemas["ExecResult"]>(
  fields: Fields,
): Fields & ExecResult {
  const { status, exitCode, stdout, stderr } = fields;
  const ok = status === "exited" && exitCode === 0;
  return withGetters(
    { ...fields, ok },
    {
      text: () =>
        joinLines([stdout, stderr, notes(fields), !ok && `[${status}, exit code ${exitCode}]`]),
      stdoutBytes: () => exactBytes(stdout, fields.stdoutBase64),
      stderrBytes: () => exactBytes(stderr, fields.stderrBase64),
    },
  );
}

export function runResult({ files = [], ...fields }: Schemas["RunResult"]): RunResult {
  const contents = files.map((file) => [file.path, Buffer.from(file.contentBase64, "base64")]);
  return execResult({ ...fields, files: Object.fromEntries(contents) });
}

function forms(byType: Schemas["Forms"]): Forms {
  const { "image/png": png, "application/json": json } = byType;
  return withGetters<object, Pick<Forms, "text" | "html" | "png" | "json">>(
    { ...byType },
    {
      text: () => byType["text/plain"],
      html: () => byType["text/html"],
      png: () => (png === undefined ? undefined : Buffer.from(png, "base64")),
      json: () => (json === undefined ? undefined : JSON.parse(json)),
    },
  ) as Forms;
}

export function cellResult(fields: Schemas["CellResult"]): CellResult {
  const { status, error } = fields;
  const displays = fields.displays.map(forms);
  const value = fields.value ? forms(fields.value) : null;
  const text = () =>
    joinLines([
      fields.stdout,
      fields.stderr,
      ...displays.map((display) => display.text),
      value?.text,
      error && (error.traceback || `${error.name}: ${error.value}`),
      notes(fields),
      status !== "succeeded" && status !== "failed" && `[${status}]`,
    ]);
  return withGetters({ ...fields, displays, value, ok: status === "succeeded" }, { text });
}
