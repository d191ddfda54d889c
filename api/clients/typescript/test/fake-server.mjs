// An HTTP server on loopback that answers as a test tells it to.

import { once } from "node:events";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { Client } from "spacelet";

/**
 * @typedef {import("node:http").ServerResponse} Response
 * @typedef {{line: string, headers: import("node:http").IncomingHttpHeaders, body: string}} Request
 * @typedef {(response: Response, request: Request) => void} Answer
 */

export const KEY = "a-key-for-tests";
export const EXITED = {
  status: "exited",
  exit_code: 0,
  stdout: "",
  stderr: "",
  truncated: false,
  denied: [],
  files: [],
};

/** Each request gets the next answer, and the last one is repeated.
 * @param {import("node:test").TestContext} test
 * @param {Answer[]} answers
 * @param {import("spacelet").ClientOptions} [options] */
export async function serve(test, answers, options = {}) {
  /** @type {Request[]} */
  const requests = [];
  const server = createServer(async (incoming, response) => {
    const body = await text(incoming).catch(() => undefined);
    if (body === undefined) return;
    const request = { line: `${incoming.method} ${incoming.url}`, headers: incoming.headers, body };
    requests.push(request);
    answers[Math.min(requests.length, answers.length) - 1]?.(response, request);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  test.after(() => {
    server.close();
    server.closeAllConnections();
  });
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  const url = `http://127.0.0.1:${port}`;
  return { client: new Client({ url, apiKey: KEY, ...options }), requests, server, url };
}

/** @param {unknown} body
 * @returns {Answer} */
export function json(body) {
  return (response) => response.end(JSON.stringify(body));
}

/** @param {number} status
 * @param {string} code
 * @param {Record<string, string>} [headers]
 * @returns {Answer} */
export function problem(status, code, headers = {}) {
  const document = { title: "Refused", status, code, detail: `because of ${code}` };
  return (response) => response.writeHead(status, headers).end(JSON.stringify(document));
}

/** @param {unknown[]} events */
export function ndjson(events) {
  return events.map((event) => `${JSON.stringify(event)}\n`).join("");
}

/** @param {unknown[]} events
 * @returns {Answer} */
export function lines(events) {
  return (response) => response.end(ndjson(events));
}

/** @type {Answer} */
export const hangUp = (response) => void response.destroy();

/** @type {Answer} */
export const noContent = (response) => void response.writeHead(204).end();

/** An answer that leaves the response to the test. */
export function held() {
  /** @type {Answer} */
  let answer = () => {};
  /** @type {Promise<Response>} */
  const response = new Promise((resolve) => (answer = resolve));
  return { answer, response };
}
