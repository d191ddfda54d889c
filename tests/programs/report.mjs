// Totals sales.csv by region, into totals/by_region.json.
import { mkdir, readFile, writeFile } from "node:fs/promises";

const rows = (await readFile("sales.csv", "utf8")).trimEnd().split("\n").slice(1);
const totals = {};
for (const row of rows) {
  const [region, cents] = row.split(",", 2);
  totals[region] = (totals[region] ?? 0) + Number(cents);
}

await mkdir("totals");
await writeFile("totals/by_region.json", JSON.stringify(totals));
console.log(`${rows.length} rows`);
