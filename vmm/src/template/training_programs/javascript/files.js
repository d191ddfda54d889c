const { createHash } = require("node:crypto");
const { once } = require("node:events");
const fs = require("node:fs");
const { resolve } = require("node:path");

(async () => {
  const name = resolve("draft.txt");
  await fs.promises.writeFile(name, Buffer.from("first\nsecond\n"));
  const hash = createHash("md5");
  const stream = fs.createReadStream(name).on("data", (bytes) => hash.update(bytes));
  await once(stream, "end");
  await new Promise((done) => setTimeout(done, 1));
  console.log(hash.digest("hex"), fs.statSync(name).size);
  fs.unlinkSync(name);
})();
