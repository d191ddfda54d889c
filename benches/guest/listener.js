// Takes over from listener.py in Firecracker's guest, and does the same for JavaScript.
// Its arguments are the modules to preload.
"use strict";

const { isBuiltin } = require("node:module");
const net = require("node:net");
const { format } = require("node:util");

const modules = process.argv.slice(1).map((name) => `node:${name}`);
for (const name of modules.filter(isBuiltin)) require(name);

// Node knows nothing of vsock, but a TCP handle can accept on any listening socket.
const { TCP, constants } = /** @type {any} */ (process).binding("tcp_wrap");
const inherited = new TCP(constants.SERVER);
inherited.open(9);

let output = "";
console.log = (...values) => void (output += `${format(...values)}\n`);
process.stdout.write = (/** @type {string} */ text) => Boolean((output += text));
process.on("uncaughtException", (error) => console.log(error));

/**
 * Answers once the program has nothing left to wait for.
 * @param {string} code
 * @param {net.Socket} connection
 */
function run(code, connection) {
  output = "";
  server.unref();
  connection.unref();
  process.once("beforeExit", () => {
    connection.end(`${output}\0`);
    server.ref();
  });
  new Function("require", code)(require);
}

const server = net.createServer((connection) => {
  let code = "";
  connection.on("error", () => connection.destroy());
  connection.on("data", (chunk) => {
    code += chunk;
    if (code.endsWith("\0")) run(code.slice(0, -1), connection);
  });
});
server.listen(inherited);
