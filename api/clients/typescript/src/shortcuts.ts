// Runs on the server that SPACELET_URL and SPACELET_API_KEY name.

import type { BatchItem } from "./batch.js";
import { Client, type MapArguments } from "./client.js";
import type { RunOptions } from "./options.js";
import type { RunResult } from "./results.js";
import type { RunEvent } from "./runs.js";

/** Runs a program in a fresh sandbox. A program that fails gives a result too. */
export async function run(code: string, options?: RunOptions): Promise<RunResult> {
  return new Client().run(code, options);
}

/** Yields a program's output as it comes, and then its `result`. Leaving earlier ends the run. */
export function stream(code: string, options?: RunOptions): AsyncGenerator<RunEvent, void> {
  return new Client().stream(code, options);
}

/**
 * Runs many programs, or one program with many inputs, each from a clean state. Items come as
 * their runs end. Nothing runs until you iterate, and leaving the iterator ends all the runs.
 */
export function map(...args: MapArguments): AsyncGenerator<BatchItem, void> {
  return new Client().map(...args);
}
