// Programs that each get a fresh sandbox.

import { runBody } from "./bodies.js";
import type { Event, OutputType } from "./models.js";
import type { RunOptions } from "./options.js";
import { type RunResult, runResult } from "./results.js";
import type { Session } from "./session.js";

/** The output comes in the events before the result, and not in it. */
export type RunEvent = Event<OutputType> | (RunResult & { type: "result" });

function runCall(code: string, { signal, ...run }: RunOptions) {
  if (typeof code !== "string") throw new TypeError("the code must be a string");
  return { json: { ...runBody(run), code }, signal };
}

export async function runOnce(session: Session, code: string, options: RunOptions) {
  return runResult(await session.call("run", runCall(code, options)));
}

export async function* streamRun(
  session: Session,
  code: string,
  options: RunOptions,
): AsyncGenerator<RunEvent, void> {
  const call = runCall(code, options);
  for await (const event of session.events<Event<OutputType | "result">, "run">(
    "run",
    call,
    "result",
  )) {
    yield event.type === "result" ? Object.assign(runResult(event), { type: event.type }) : event;
  }
}
