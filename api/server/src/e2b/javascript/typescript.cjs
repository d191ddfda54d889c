// Runs once in a JavaScript context, and has it take TypeScript. Types are removed, not checked.
//
// Debian's npm brings Babel along. The runner gets each cell as JavaScript when it reads it.
"use strict";

const fs = require("node:fs");

const CELL = /^\/run\/spacelet\/context-\d+\/cell$/;
/** The system's copy, whatever the working folder has. */
const load = (/** @type {string} */ name) => require(`/usr/share/nodejs/@babel/${name}`);

/** @param {string} source */
function compile(source) {
  try {
    const { code } = load("core").transformSync(source, {
      babelrc: false,
      browserslistConfigFile: false,
      configFile: false,
      highlightCode: false,
      retainLines: true,
      // A later cell may use what this one imports.
      plugins: [[load("plugin-transform-typescript"), { onlyRemoveTypeImports: true }]],
    });
    // Babel adds that in place of an `import type`, but a cell is no module.
    return code.replace(/export \{\};$/, "");
  } catch (error) {
    const kind = error instanceof SyntaxError ? "SyntaxError" : "Error";
    const message = String(error).replace(/^\w+: (unknown: )?/, "");
    return `throw new ${kind}(${JSON.stringify(message)})`;
  }
}

const read = fs.readFileSync;
Reflect.set(fs, "readFileSync", (/** @type {any} */ path, /** @type {any} */ options) => {
  const contents = read(path, options);
  return typeof path === "string" && CELL.test(path) ? compile(String(contents)) : contents;
});
