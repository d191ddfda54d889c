// Prints all that a program can see of how it was started.
"use strict";

const fs = require("node:fs");

console.log(JSON.stringify(RegExp.lastMatch), process.argv, process.execArgv, process.cwd());
console.log(Object.entries(process.env).sort(), Object.keys(globalThis));
console.log(require.main === module, module, Object.keys(require.cache));
console.log(Object.getOwnPropertyDescriptor(require("node:module"), "runMain"));
console.log("gc" in globalThis, require("node:vm").runInNewContext("typeof gc"));
console.log(JSON.stringify(fs.readFileSync(0, "utf8")));

setTimeout(() => console.log("timer"), 1);
Promise.resolve().then(() => console.log("promise"));
process.nextTick(() => console.log("tick"));
process.on("exit", (code) => console.log("exit", code));
