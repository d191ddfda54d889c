async function main() {
  const { basename } = await import("node:path");
  const { setImmediate } = await import("node:timers/promises");
  const files = ["/a/one.txt", "/b/two.txt"];
  console.log(await Promise.all(files.map((file) => setImmediate(basename(file, ".txt")))));
}

main();
