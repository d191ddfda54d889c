// One HTTP exchange. It uses node:http because fetch gives up on a response that is silent for 300 s.

import http from "node:http";
import https from "node:https";
import { Readable } from "node:stream";
import { ConnectionFailedError } from "./errors.js";

/** Text, which is sent as UTF-8, bytes, or a stream of either, such as `fs.createReadStream` gives. */
export type Content = string | Uint8Array | AsyncIterable<string | Uint8Array>;

export interface HttpRequest {
  method: string;
  url: URL;
  headers: Record<string, string>;
  body?: Content;
  ca?: string;
  /** Ends the wait for the response's head. */
  signal?: AbortSignal;
}

export interface HttpResponse {
  status: number;
  headers: http.IncomingHttpHeaders;
  /** Reads the body. Leaving the iterator early, or aborting, closes the connection. */
  read(signal?: AbortSignal): AsyncGenerator<Buffer, void>;
  close(): void;
}

/** No response came. */
export class NoResponseError extends ConnectionFailedError {
  override name = "ConnectionFailedError";

  constructor(
    url: URL,
    cause: Error & { code?: string },
    /** If not, the server has seen nothing of the request. */
    readonly wasConnected: boolean,
  ) {
    const what = wasConnected ? "lost the connection to" : "can't connect to";
    super(`${what} ${url.origin}: ${cause.message || cause.code}`, { cause });
  }
}

// The timeout closes only idle connections, well before a server or a proxy would.
const AGENT_OPTIONS = { keepAlive: true, timeout: 4000 };
const httpAgent = new http.Agent(AGENT_OPTIONS);
const httpsAgent = new https.Agent(AGENT_OPTIONS);
/** TCP probes notice a host that is gone, and keep a silent connection known to routers. */
const PROBE_DELAY_MS = 30_000;

export function isStream(body: unknown): body is AsyncIterable<string | Uint8Array> {
  return typeof body === "object" && body !== null && Symbol.asyncIterator in body;
}

export function checkContent(content: unknown, name: string): void {
  if (typeof content !== "string" && !(content instanceof Uint8Array)) {
    throw new TypeError(`${name} must be a string or a Uint8Array`);
  }
}

async function* readBody(
  message: http.IncomingMessage,
  signal?: AbortSignal,
): AsyncGenerator<Buffer, void> {
  const close = () => message.destroy();
  signal?.addEventListener("abort", close);
  try {
    signal?.throwIfAborted();
    yield* message;
  } catch (cause) {
    signal?.throwIfAborted();
    throw new ConnectionFailedError("the server's response was cut off", { cause });
  } finally {
    signal?.removeEventListener("abort", close);
    close();
  }
}

export function send(request: HttpRequest): Promise<HttpResponse> {
  const { method, url, headers, body, ca, signal } = request;
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    if (body !== undefined && !isStream(body)) checkContent(body, "the content");
    const isTls = url.protocol === "https:";
    const outgoing = isTls
      ? https.request(url, { method, headers, agent: httpsAgent, ca })
      : http.request(url, { method, headers, agent: httpAgent });
    let wasConnected = false;

    const abort = () => fail(signal?.reason);
    const fail = (error: unknown) => {
      signal?.removeEventListener("abort", abort);
      reject(error);
      outgoing.destroy();
    };
    signal?.addEventListener("abort", abort);
    outgoing.on("error", (cause) => fail(new NoResponseError(url, cause, wasConnected)));
    outgoing.on("socket", (socket) => {
      socket.setKeepAlive(true, PROBE_DELAY_MS);
      if (outgoing.reusedSocket) wasConnected = true;
      else socket.once(isTls ? "secureConnect" : "connect", () => (wasConnected = true));
    });
    outgoing.on("response", (message) => {
      signal?.removeEventListener("abort", abort);
      // A refusal can come before the end of an upload, which is then of no use.
      message.on("close", () => outgoing.writableEnded || outgoing.destroy());
      resolve({
        status: message.statusCode ?? 0,
        headers: message.headers,
        read: (readSignal) => readBody(message, readSignal),
        close: () => void message.destroy(),
      });
    });

    if (isStream(body)) {
      // If the source fails, the request is cut off, so that the server keeps no partial file.
      const source = Readable.from(body, { objectMode: false }).on("error", fail);
      outgoing.on("close", () => source.destroy());
      source.pipe(outgoing);
    } else {
      outgoing.end(body);
    }
  });
}

/** A guest decides how long its files and responses are, so reading one whole has a limit. */
const MAX_WHOLE_MIB = 256;

export async function readAll(chunks: AsyncIterable<Uint8Array>): Promise<Buffer> {
  const parts = [];
  let size = 0;
  for await (const chunk of chunks) {
    size += chunk.length;
    if (size > MAX_WHOLE_MIB * 2 ** 20) {
      throw new RangeError(`the response is over ${MAX_WHOLE_MIB} MiB, so read it in chunks`);
    }
    parts.push(chunk);
  }
  return Buffer.concat(parts, size);
}
