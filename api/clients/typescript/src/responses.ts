// Reads the server's responses: documents, problems and streams of events.

import { ConnectionFailedError, errorFromProblem, type ProblemError } from "./errors.js";
import { type HttpResponse, readAll } from "./http.js";
import { decodeJson } from "./json.js";
import { readLines } from "./lines.js";
import type { Schemas } from "./models.js";
import { parseRetryAfter } from "./retries.js";

/** Undefined for an empty body. */
export async function readJson(response: HttpResponse, signal?: AbortSignal): Promise<unknown> {
  const text = (await readAll(response.read(signal))).toString();
  return response.status === 204 ? undefined : decodeJson(text);
}

export function parseProblem(text: string): Schemas["Problem"] | undefined {
  try {
    const problem = JSON.parse(text);
    const isProblem = typeof problem.code === "string" && typeof problem.detail === "string";
    return isProblem ? problem : undefined;
  } catch {
    return undefined;
  }
}

/** The error that a response with a bad status stands for. It may be from a proxy. */
export async function readError(
  response: HttpResponse,
  signal?: AbortSignal,
): Promise<ProblemError> {
  const { status, headers } = response;
  const text = (await readAll(response.read(signal))).toString();
  const problem = parseProblem(text);
  const excerpt = text.replace(/\s+/g, " ").trim().slice(0, 200);
  return errorFromProblem({
    status,
    code: problem?.code,
    detail: problem?.detail ?? `the server answered with status ${status}: ${excerpt || "no body"}`,
    retryAfterSeconds: parseRetryAfter(headers["retry-after"]),
  });
}

/**
 * Yields a stream's events, and throws a problem that ends it. A stream that should have an event
 * of the type `last`, and doesn't, was cut off.
 */
export async function* readEvents<Event extends { type: string }>(
  response: HttpResponse,
  last: Event["type"] | undefined,
  signal?: AbortSignal,
): AsyncGenerator<Event, void> {
  let lastEvent: Event | undefined;
  for await (const line of readLines(response.read(signal))) {
    signal?.throwIfAborted();
    const event = decodeJson(line) as Event;
    // In a batch, a problem with an index concerns only that run.
    if (event.type === "problem" && (event as { index?: number }).index === undefined) {
      throw errorFromProblem(event as Event & Schemas["Problem"]);
    }
    if (event.type === last) lastEvent = event;
    else yield event;
  }
  // Held back until the response has ended, so that a caller who stops here keeps the connection.
  if (lastEvent) yield lastEvent;
  else if (last) throw new ConnectionFailedError(`the stream ended before its ${last} event`);
}
