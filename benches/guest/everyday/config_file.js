const fs = require("fs");
const os = require("os");
const path = require("path");

const folder = fs.mkdtempSync(path.join(os.tmpdir(), "config-"));
const file = path.join(folder, "settings.json");
fs.writeFileSync(file, JSON.stringify({ retries: 3, verbose: true }));
console.log(JSON.parse(fs.readFileSync(file, "utf8")), fs.readdirSync(folder));
fs.rmSync(folder, { recursive: true });
