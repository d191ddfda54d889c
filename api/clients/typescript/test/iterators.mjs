// Node 20 has no Array.fromAsync.

/** @template T
 * @param {AsyncIterable<T>} items */
export async function toArray(items) {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}
