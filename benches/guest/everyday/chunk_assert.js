const assert = require("node:assert");

function chunk(items, size) {
  if (size < 1) throw new RangeError("size must be positive");
  const count = Math.ceil(items.length / size);
  return Array.from({ length: count }, (_, index) => items.slice(index * size, (index + 1) * size));
}

assert.deepStrictEqual(chunk([1, 2, 3], 2), [[1, 2], [3]]);
assert.strictEqual(chunk([], 3).length, 0);
assert.throws(() => chunk([1], 0), RangeError);
console.log("all passed");
