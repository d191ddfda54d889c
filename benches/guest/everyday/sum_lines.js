const readline = require("readline");
const { Readable } = require("stream");

const lines = readline.createInterface({ input: Readable.from(["1 2\n3 4\n", "5 6\n"]) });
let total = 0;
lines.on("line", (line) => {
  total += line.split(" ").map(Number).reduce((left, right) => left * right);
});
lines.on("close", () => console.log(`total: ${total}`));
