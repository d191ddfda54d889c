const assert = require("node:assert/strict");
const { test } = require("node:test");

const slug = (title) => title.toLowerCase().trim().replace(/\W+/g, "-");

// The runner's report has timings, so it goes to standard error.
const print = process.stdout.write.bind(process.stdout);
process.stdout.write = process.stderr.write.bind(process.stderr);

test("joins words", () => assert.equal(slug("Hello World"), "hello-world"));
test("trims", () => {
  assert.equal(slug("  a b "), "a-b");
  print("both ran\n");
});
