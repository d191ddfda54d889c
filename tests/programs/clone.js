// Prints the time, the marks that other clones left, and a value from each random generator.
"use strict";

const crypto = require("node:crypto");
const fs = require("node:fs");
const { Duplex } = require("node:stream");
const tls = require("node:tls");
const vm = require("node:vm");
const { Worker } = require("node:worker_threads");

console.log("time", Math.floor(Date.now() / 1000));

const marks = ["/home/user", "/tmp", "/dev/shm"].map((folder) => `${folder}/mark`);
console.log("marks", marks.filter(fs.existsSync).length);
marks.forEach((path) => fs.writeFileSync(path, "here", { flush: true }));

console.log("math", Math.random());
console.log("context", vm.runInNewContext("Math.random()"));
console.log("next-context", vm.runInNewContext("Math.random()"));
console.log("bytes", crypto.randomBytes(16).toString("hex"));
console.log("uuid", crypto.randomUUID());
console.log("key", crypto.generateKeyPairSync("x25519").privateKey.export({ format: "jwk" }).d);
crypto.randomBytes(16, (_, bytes) => console.log("async-bytes", bytes.toString("hex")));

// The client random follows the record's header, the message's header and the version.
const socket = new Duplex({
  read() {},
  write(hello) {
    console.log("tls", hello.toString("hex", 11, 43));
    setImmediate(() => client.destroy());
  },
});
const client = tls.connect({ socket, ca: [] });

for (const name of process.argv.slice(2)) {
  new Worker(`require("fs").writeSync(1, "${name} " + Math.random() + "\\n")`, { eval: true });
}
