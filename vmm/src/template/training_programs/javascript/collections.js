const assert = require("assert");

class Tally {
  #counts = new Map();
  add(key) {
    this.#counts.set(key, (this.#counts.get(key) ?? 0) + 1);
  }
  get sorted() {
    return [...this.#counts].sort(([, left], [, right]) => right - left);
  }
}

const tally = new Tally();
for (const word of "red green red blue".match(/[a-z]+/g)) tally.add(word.toUpperCase());
assert.deepEqual(tally.sorted[0], ["RED", 2]);
console.log(`mean: ${(4 / 3).toFixed(2)}`, Object.fromEntries(tally.sorted), new Set([1.5]));
console.log(JSON.parse(JSON.stringify({ at: new Date(0), list: tally.sorted }, null, 2)));
