// Gathers a stream of events into a result. The limits on its size are those of the server's results.

import { isUtf8 } from "node:buffer";
import { ConnectionFailedError } from "./errors.js";
import type { CellEvent, Event, OutputType, ProcessEvent, Schemas } from "./models.js";
import { type CellResult, cellResult, exactBytes, type ExecResult, execResult } from "./results.js";

const MAX_STREAM_BYTES = 16 * 2 ** 20;
const MAX_DISPLAY_BYTES = 64 * 2 ** 20;

class Output {
  readonly #chunks = { stdout: [] as Buffer[], stderr: [] as Buffer[] };
  readonly #room = { stdout: MAX_STREAM_BYTES, stderr: MAX_STREAM_BYTES };
  isTruncated = false;

  add(event: Event<OutputType>): void {
    if (event.type === "missed") {
      this.isTruncated = true;
      return;
    }
    const bytes = exactBytes(event.text, event.base64);
    const kept = bytes.subarray(0, this.#room[event.type]);
    this.isTruncated ||= kept.length < bytes.length;
    this.#room[event.type] -= kept.length;
    if (kept.length > 0) this.#chunks[event.type].push(kept);
  }

  streams(): Schemas["Streams"] {
    const stdout = Buffer.concat(this.#chunks.stdout);
    const stderr = Buffer.concat(this.#chunks.stderr);
    return {
      stdout: stdout.toString(),
      stderr: stderr.toString(),
      ...(isUtf8(stdout) ? {} : { stdoutBase64: stdout.toString("base64") }),
      ...(isUtf8(stderr) ? {} : { stderrBase64: stderr.toString("base64") }),
      truncated: this.isTruncated,
    };
  }
}

function isOutput(event: Event): event is Event<OutputType> {
  return event.type === "stdout" || event.type === "stderr" || event.type === "missed";
}

export async function collectProcess(events: AsyncIterable<ProcessEvent>): Promise<ExecResult> {
  const output = new Output();
  for await (const event of events) {
    if (isOutput(event)) output.add(event);
    else if (event.type === "ended") {
      const { status, exitCode, denied } = event;
      return execResult({ status, exitCode, denied, ...output.streams() });
    }
  }
  throw new ConnectionFailedError("the stream ended before the process did");
}

/** `id` is for a stream that has no `started` event. */
export async function collectCell(events: AsyncIterable<CellEvent>, id = 0): Promise<CellResult> {
  const output = new Output();
  const cell: Pick<Schemas["CellResult"], "id" | "number" | "displays" | "value" | "error"> = {
    id,
    number: null,
    displays: [],
    value: null,
    error: null,
  };
  let displayBytes = 0;
  for await (const event of events) {
    if (isOutput(event)) output.add(event);
    else if (event.type === "started") cell.id = event.id;
    else if (event.type === "began") cell.number = event.number;
    else if (event.type === "value") cell.value = event.forms;
    else if (event.type === "display") {
      displayBytes += JSON.stringify(event.forms).length;
      if (displayBytes > MAX_DISPLAY_BYTES) output.isTruncated = true;
      else cell.displays.push(event.forms);
    } else if (event.type === "error") {
      cell.error = { name: event.name, value: event.value, traceback: event.traceback };
    } else if (event.type === "finished") {
      const { stdout, stderr, truncated } = output.streams();
      const { status, denied } = event;
      return cellResult({ ...cell, status, denied, stdout, stderr, truncated });
    }
  }
  throw new ConnectionFailedError("the stream ended before the cell did");
}
