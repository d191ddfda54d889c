// Settings and arguments that are missing or wrong.

import assert from "node:assert/strict";
import { test } from "node:test";
import { inspect } from "node:util";
import { Client, run, Sandbox } from "spacelet";
import { json, KEY, serve } from "./fake-server.mjs";

delete process.env.SPACELET_URL;
delete process.env.SPACELET_API_KEY;

test("an error names the setting at fault", async () => {
  const name = "ConfigurationError";
  await assert.rejects(run("1"), { name, message: /SPACELET_URL/ });
  await assert.rejects(Sandbox.create(), { name, message: /SPACELET_URL/ });
  const url = "http://spacelet.test";
  /** @type {[object, RegExp][]} */
  const cases = [
    [{ url }, /SPACELET_API_KEY/],
    [{ url: "spacelet.test:80", apiKey: KEY }, /http:\/\//],
    [{ url: "http://ada:secret@spacelet.test", apiKey: KEY }, /login/],
    [{ url, apiKey: "a\nb" }, /printable/],
    [{ url, apiKey: KEY, retrySeconds: NaN }, /retrySeconds/],
    [{ baseUrl: url }, /baseUrl/],
  ];
  for (const [options, message] of cases) {
    assert.throws(() => new Client(options), { name, message });
  }
});

test("a bad argument is refused before anything is sent", async (test) => {
  const { client, requests } = await serve(test, [json({})]);
  /** @type {[any, RegExp][]} */
  const cases = [
    [{ timeoutSeconds: NaN }, /timeoutSeconds must be a finite number/],
    [{ files: { a: 1 } }, /the file a must be a string or a Uint8Array/],
    [{ files: new Map() }, /files must be a plain object/],
    [{ env: new Map() }, /env must be a plain object/],
    [{ policy: { deny: ["*"] } }, /pass allow, deny and secrets/],
  ];
  for (const [options, message] of cases) await assert.rejects(client.run("", options), message);
  await assert.rejects(client.volumes.remove(".."), /not the id or name of a volume/);
  await assert.rejects(client.volumes.files("v").write("a", /** @type {any} */ ({})), /content/);
  await assert.rejects(
    client.volumes.files("v").write("a", /** @type {any} */ (undefined)),
    /content/,
  );
  await assert.rejects(client.builds.start("t", { executable: ["a"] }), /not in files/);
  assert.throws(() => Reflect.construct(Sandbox, [{}]), /Sandbox.create/);
  assert.deepEqual(requests, []);
});

test("printing a client or a sandbox shows no secret", async (test) => {
  const { client } = await serve(test, [json({ id: "box", token: "the-token" })]);
  const shown = inspect([client, await client.sandboxes.get("box")], { depth: null });
  assert.match(shown, /box/);
  assert.doesNotMatch(shown, new RegExp(`${KEY}|the-token`));
});
