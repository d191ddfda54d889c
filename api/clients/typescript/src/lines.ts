// Splits a response into lines.

import { ConnectionFailedError } from "./errors.js";

const NEWLINE = 0x0a;

/** Yields each line that is not blank. The last must end with a newline too. */
export async function* readLines(chunks: AsyncIterable<Uint8Array>): AsyncGenerator<string, void> {
  let parts: Uint8Array[] = [];
  for await (let chunk of chunks) {
    for (let end; (end = chunk.indexOf(NEWLINE)) >= 0; chunk = chunk.subarray(end + 1)) {
      const line = Buffer.concat([...parts, chunk.subarray(0, end)]).toString();
      parts = [];
      if (line.trim()) yield line;
    }
    if (chunk.length > 0) parts.push(chunk);
  }
  if (parts.length > 0)
    throw new ConnectionFailedError("the server's stream was cut off inside a line");
}
