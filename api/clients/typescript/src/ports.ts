// HTTP servers in a guest.

import type { IncomingHttpHeaders } from "node:http";
import { errorFromProblem, ProblemError } from "./errors.js";
import { type Content, readAll } from "./http.js";
import type { SandboxInfo } from "./models.js";
import type { CallOptions } from "./options.js";
import { parseProblem } from "./responses.js";
import type { Session } from "./session.js";

export interface PortRequestOptions extends CallOptions {
  method?: string;
  headers?: Record<string, string>;
  content?: Content;
}

export interface PortResponse {
  status: number;
  headers: IncomingHttpHeaders;
  body: Buffer;
}

export class Ports {
  readonly #session: Session;
  readonly #info: SandboxInfo;

  constructor(session: Session, info: SandboxInfo) {
    this.#session = session;
    this.#info = info;
  }

  #locate(port: number, path: string): URL {
    if (!Number.isInteger(port) || port < 1 || port > 65535) {
      throw new RangeError(`a port is a number from 1 to 65535, not ${port}`);
    }
    const top = new URL(`${this.#session.url}/v1/sandboxes/${this.#info.id}/ports/${port}/`);
    const url = new URL(top.href + path.replace(/^\//, ""));
    if (!url.pathname.startsWith(top.pathname)) {
      throw new TypeError(`the path ${path} leads out of the port`);
    }
    return url;
  }

  /** A URL with the sandbox's token, which gives access to all the sandbox's ports. */
  url(port: number, path = "/"): string {
    const url = this.#locate(port, path);
    url.search += `${url.search ? "&" : ""}spacelet_token=${this.#info.token}`;
    return url.href;
  }

  /** Sends one request, and returns the guest's response whatever its status. */
  async request(port: number, path = "/", options: PortRequestOptions = {}): Promise<PortResponse> {
    const { method = "GET", content, signal } = options;
    const response = await this.#session.sendWithoutKey({
      method,
      url: this.#locate(port, path),
      headers: { ...options.headers, "spacelet-token": this.#info.token },
      body: content,
      signal,
    });
    const { status, headers } = response;
    const body = await readAll(response.read(signal));
    if (headers["content-type"] === "application/problem+json") {
      const problem = parseProblem(body.toString());
      const error = problem && errorFromProblem(problem);
      // A problem with a code that the server doesn't use is from the guest's program.
      if (error && error.constructor !== ProblemError) throw error;
    }
    return { status, headers, body };
  }
}
