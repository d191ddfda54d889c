// Calls the operations of openapi.json on one server, with retries.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import type { Signals } from "./abort.js";
import {
  checkContent,
  type Content,
  type HttpRequest,
  type HttpResponse,
  isStream,
  send,
} from "./http.js";
import { encodeJson } from "./json.js";
import { readError, readEvents, readJson } from "./responses.js";
import { Retries } from "./retries.js";
import { type operations, ROUTES } from "./schema.js";
import type { Settings } from "./settings.js";

type Operation = keyof operations;
type JsonOf<Message> = Message extends { content: { "application/json": infer Body } }
  ? Body
  : undefined;
type Responses<Name extends Operation> = operations[Name]["responses"];
type Reply<Name extends Operation> = JsonOf<Responses<Name>[keyof Responses<Name>]>;
type Item<Name extends Operation> = Reply<Name> extends { items: (infer T)[] } ? T : never;

type Call<Name extends Operation> = Signals &
  Pick<operations[Name]["parameters"], "path" | "query"> & {
    json?: JsonOf<operations[Name]["requestBody"]>;
    /** The body as it is sent. */
    content?: Content;
    /** Set if it does no harm to send the request twice. That is implied for a GET. */
    isRepeatable?: boolean;
  };

interface Route {
  method: string;
  path: string;
  bodyType?: string;
  /** Whether it takes an `Idempotency-Key`. */
  isKeyed?: boolean;
}

const PAGE_SIZE = 1000;

function fillPath(template: string, values: Record<string, unknown> = {}): string {
  return template.replace(/\{(\w+)\}/g, (_, name: string) => {
    const value = values[name];
    const isScalar = typeof value === "string" || typeof value === "number";
    // Dots and empty names would lead to another route.
    if (!isScalar || /^\.{0,2}$/.test(String(value))) {
      throw new TypeError(`${JSON.stringify(value)} is not the id or name of a ${name}`);
    }
    return encodeURIComponent(value);
  });
}

export class Session {
  // Private at run time too, so that printing a client or a sandbox doesn't show the key.
  readonly #settings: Settings;

  constructor(settings: Settings) {
    this.#settings = settings;
  }

  get url(): string {
    return this.#settings.url;
  }

  async call<Name extends Operation>(name: Name, call: Call<Name>): Promise<Reply<Name>> {
    const read = (response: HttpResponse) => readJson(response, call.disconnect ?? call.signal);
    return (await this.#exchange(name, call, "application/json", read)) as Reply<Name>;
  }

  /** Fetches each page of a list when the one before is used up. */
  async *pages<Name extends Operation>(
    name: Name,
    call: Call<Name>,
  ): AsyncGenerator<Item<Name>, void> {
    let after: string | null | undefined;
    do {
      const query = { ...call.query, limit: PAGE_SIZE, after };
      const page = (await this.call(name, { ...call, query } as Call<Name>)) as {
        items: Item<Name>[];
        next?: string | null;
      };
      yield* page.items;
      after = page.next;
    } while (after);
  }

  async *chunks<Name extends Operation>(
    name: Name,
    call: Call<Name>,
  ): AsyncGenerator<Buffer, void> {
    const response = await this.#exchange(name, call, "*/*", (response) => response);
    yield* response.read(call.signal);
  }

  /** Once a stream has opened, its request is never sent again. */
  openStream<Name extends Operation>(name: Name, call: Call<Name>): Promise<HttpResponse> {
    return this.#exchange(name, call, "application/x-ndjson", (response) => response);
  }

  async *events<Event extends { type: string }, Name extends Operation>(
    name: Name,
    call: Call<Name>,
    last: NoInfer<Event>["type"] | undefined,
  ): AsyncGenerator<Event, void> {
    yield* readEvents<Event>(await this.openStream(name, call), last, call.signal);
  }

  /** Sends a request once, with no API key. */
  sendWithoutKey(request: Omit<HttpRequest, "ca">): Promise<HttpResponse> {
    return send({ ...request, ca: this.#settings.ca });
  }

  async #exchange<Name extends Operation, T>(
    name: Name,
    call: Call<Name>,
    accept: string,
    read: (response: HttpResponse) => T | Promise<T>,
  ): Promise<T> {
    const route: Route = ROUTES[name];
    const request = this.#request(route, call, accept);
    const isRepeatable = Boolean(route.method === "GET" || route.isKeyed || call.isRepeatable);
    // A stream can't be read a second time.
    const retrySeconds = isStream(request.body) ? 0 : this.#settings.retrySeconds;
    const retries = new Retries(retrySeconds, isRepeatable);
    for (;;) {
      call.signal?.throwIfAborted();
      try {
        const response = await send(request);
        if (response.status >= 300) throw await readError(response, request.signal);
        return await read(response);
      } catch (error) {
        const delay = retries.delayAfter(error);
        if (delay === undefined) throw error;
        // An abort ends the wait, and its own reason is thrown above.
        await sleep(delay * 1000, undefined, { signal: call.signal }).catch(() => {});
      }
    }
  }

  #request<Name extends Operation>(route: Route, call: Call<Name>, accept: string): HttpRequest {
    const url = new URL(this.url + fillPath(route.path, call.path));
    for (const [name, value] of Object.entries(call.query ?? {})) {
      if (value !== undefined) url.searchParams.set(name, String(value));
    }
    // Otherwise a content that is undefined by mistake would write an empty file.
    if ("content" in call && !isStream(call.content)) checkContent(call.content, "the content");
    const body = call.json === undefined ? call.content : encodeJson(call.json);
    const headers: Record<string, string> = {
      accept,
      authorization: `Bearer ${this.#settings.apiKey}`,
    };
    if (route.bodyType && body !== undefined) headers["content-type"] = route.bodyType;
    if (route.isKeyed) headers["idempotency-key"] = randomUUID();
    const signal = call.disconnect ?? call.signal;
    return { method: route.method, url, headers, body, signal, ca: this.#settings.ca };
  }
}
