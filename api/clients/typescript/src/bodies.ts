// Turns options into the bodies of requests. The server rejects the fields that it doesn't know.

import { checkContent } from "./http.js";
import type { Schemas } from "./models.js";
import type { BuildOptions, Command, Policy, ProcessOptions, Run } from "./options.js";

function toBase64(content: string | Uint8Array, name: string): string {
  checkContent(content, name);
  return Buffer.from(content).toString("base64");
}

function listFiles(files: Record<string, string | Uint8Array> = {}) {
  if (typeof files !== "object" || Symbol.iterator in files) {
    throw new TypeError("files must be a plain object, with each file's content under its path");
  }
  return Object.entries(files);
}

/** Gathers `allow`, `deny` and `secrets` under `policy`. */
export function withPolicy<Options extends Policy>(options: Options) {
  if ("policy" in options) {
    throw new TypeError("there is no option named policy: pass allow, deny and secrets directly");
  }
  const { allow, deny, secrets, ...others } = options;
  const isGiven = (allow ?? deny ?? secrets) !== undefined;
  return { ...others, policy: isGiven ? { allow, deny, secrets } : undefined };
}

export function runBody(run: Run): Partial<Schemas["RunRequest"]> {
  const { stdin, files, ...others } = withPolicy(run);
  const body: Partial<Schemas["RunRequest"]> = others;
  if (typeof stdin === "string") body.stdin = stdin;
  else if (stdin !== undefined) body.stdinBase64 = toBase64(stdin, "stdin");

  const texts: [string, string][] = [];
  const binaries: [string, string][] = [];
  for (const [path, content] of listFiles(files)) {
    if (typeof content === "string") texts.push([path, content]);
    else binaries.push([path, toBase64(content, `the file ${path}`)]);
  }
  if (texts.length > 0) body.files = Object.fromEntries(texts);
  if (binaries.length > 0) body.filesBase64 = Object.fromEntries(binaries);
  return body;
}

export function processBody(
  command: Command,
  options: Omit<ProcessOptions, "signal">,
): Schemas["ProcessRequest"] {
  return {
    ...options,
    command: typeof command === "string" ? ["sh", "-c", command] : [...command],
  };
}

export function buildBody(options: Omit<BuildOptions, "signal">): Schemas["BuildRequest"] {
  const { files = {}, executable = [], ...others } = options;
  const missing = executable.find((path) => !Object.hasOwn(files, path));
  if (missing !== undefined) throw new TypeError(`${missing} is in executable, but not in files`);
  return {
    ...others,
    files: listFiles(files).map(([path, content]) => ({
      path,
      contentBase64: toBase64(content, `the file ${path}`),
      executable: executable.includes(path),
    })),
  };
}
