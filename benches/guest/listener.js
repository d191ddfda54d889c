// Takes over from listener.py in Firecracker's guest, and does the same for JavaScript.
"use strict";

const net = require("node:net");
const { format } = require("node:util");

// Node knows nothing of vsock, but a TCP handle can accept on any listening socket.
const { TCP, constants } = /** @type {any} */ (process).binding("tcp_wrap");
const inherited = new TCP(constants.SERVER);
inherited.open(9);

/** @param {string} code */
function run(code) {
  let output = "";
  /** @param {unknown[]} values */
  const log = (...values) => (output += `${format(...values)}\n`);
  try {
    new Function("console", code)({ log });
  } catch (error) {
    log(error);
  }
  return output;
}

net
  .createServer((connection) => {
    let code = "";
    connection.on("error", () => connection.destroy());
    connection.on("data", (chunk) => {
      code += chunk;
      if (code.endsWith("\0")) connection.end(`${run(code.slice(0, -1))}\0`);
    });
  })
  .listen(inherited);
