// A server behind TLS, with a certificate of its own.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:https";
import { test } from "node:test";
import { Client } from "spacelet";
import { EXITED, KEY } from "./fake-server.mjs";

const SELF_SIGNED =
  "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test " +
  "-addext subjectAltName=IP:127.0.0.1 -keyout -";

test("a certificate is trusted only by the client that was given it", async (test) => {
  const pem = execFileSync("openssl", SELF_SIGNED.split(" "), { encoding: "utf8", stdio: "pipe" });
  const server = createServer({ key: pem, cert: pem }, (_, response) =>
    response.end(JSON.stringify(EXITED)),
  );
  await once(server.listen(0, "127.0.0.1"), "listening");
  test.after(() => server.close());
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  const options = { url: `https://127.0.0.1:${port}`, apiKey: KEY, retrySeconds: 0 };
  assert.ok((await new Client({ ...options, ca: pem }).run("")).ok);
  await assert.rejects(new Client(options).run(""), /can't connect to .*self-signed/);
});
