// Prints what a program can see of Node's own modules, which a warm Node has loaded and used.
"use strict";

const { readFileSync } = require("node:fs");

// A pipe stops blocking once the program uses its stream.
const flags = () => [1, 2].map((fd) => readFileSync(`/proc/self/fdinfo/${fd}`, "utf8").match(/flags.*/)[0]);
process.stderr.write("");
console.log(flags(), process.stdout.bytesWritten);

// An ES import sees an export that was replaced before it.
require("node:path").basename = () => "replaced";
import("node:path").then(async ({ basename }) => {
  console.log(basename("/a"));
  for (const name of ["assert", "crypto", "events", "readline", "stream", "util", "zlib"]) {
    console.log(name, Object.keys(await import(`node:${name}`)).join());
  }
  const print = process.stdout.write.bind(process.stdout);
  // The test runner's report has timings.
  process.stdout.write = () => true;
  require("node:test")("a test", () => print("test ran\n"));
});
