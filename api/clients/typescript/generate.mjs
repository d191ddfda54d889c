// Writes src/schema.ts from docs/openapi.json. With --check, fails if that would change the file.

import { readFileSync, writeFileSync } from "node:fs";
import openapiTS, { astToString } from "openapi-typescript";
import ts from "typescript";

const SOURCE = new URL("../../../docs/openapi.json", import.meta.url);
const TARGET = new URL("src/schema.ts", import.meta.url);
const COMMAND = "npm run generate --prefix api/clients/typescript";

const openapi = JSON.parse(readFileSync(SOURCE, "utf8"));

/** The client converts names back by rule, so each must survive the round trip.
 * @param {string} name */
function camelCase(name) {
  if (!/^[a-z][a-z0-9]*(_[a-z][a-z0-9]*)*$/.test(name)) {
    throw new Error(`the field ${name} has no camelCase name that can be converted back`);
  }
  return name.replace(/_[a-z]/g, (pair) => pair.slice(1).toUpperCase());
}

/** Whether a schema allows an object whose keys are the user's own.
 * @param {any} schema
 * @returns {boolean} */
function isMap(schema) {
  if (schema.$ref) return isMap(openapi.components.schemas[schema.$ref.split("/").at(-1)]);
  return Boolean(schema.additionalProperties) || (schema.oneOf ?? []).some(isMap);
}

const mapFields = new Set();
const mapListFields = new Set();

/** Renames the fields of every schema under `node`, and notes which ones hold maps.
 * @param {any} node */
function renameFields(node) {
  if (typeof node !== "object" || node === null) return;
  Object.values(node).forEach(renameFields);
  if (!node.properties) return;
  const fields = Object.entries(node.properties);
  for (const [name, schema] of fields) {
    if (isMap(schema)) mapFields.add(name);
    if (schema.items && isMap(schema.items)) mapListFields.add(name);
  }
  node.properties = Object.fromEntries(fields.map(([name, schema]) => [camelCase(name), schema]));
  node.required &&= node.required.map(camelCase);
}

/** Returns a line for each operation. Drops the responses for errors, which are all alike. */
function listOperations() {
  const lines = [];
  for (const [path, { parameters: _shared, ...methods }] of Object.entries(openapi.paths)) {
    for (const [method, operation] of Object.entries(methods)) {
      const responses = Object.entries(operation.responses);
      operation.responses = Object.fromEntries(
        responses.filter(([status]) => /^[12]/.test(status)),
      );
      const isKeyed = (operation.parameters ?? []).some(
        (/** @type {{name: string}} */ parameter) => parameter.name === "Idempotency-Key",
      );
      const bodyType = Object.keys(operation.requestBody?.content ?? {})[0];
      const route = { method: method.toUpperCase(), path, bodyType, isKeyed: isKeyed || undefined };
      lines.push(`    ${operation.operationId}: ${JSON.stringify(route)},`);
    }
  }
  return lines;
}

renameFields(openapi.components.schemas);
const operations = listOperations();
const declarations = (await openapiTS(openapi, { defaultNonNullable: false })).filter(
  (node) => ts.isInterfaceDeclaration(node) && node.name.text !== "paths",
);
const text = `// Generated from docs/openapi.json, with fields in camelCase. Don't edit it, but run:
// ${COMMAND}

${astToString(declarations)}
export const ROUTES = {
${operations.join("\n")}
};
export const MAP_FIELDS = ${JSON.stringify([...mapFields].sort())};
export const MAP_LIST_FIELDS = ${JSON.stringify([...mapListFields].sort())};
`;

if (!process.argv.includes("--check")) {
  writeFileSync(TARGET, text);
} else if (readFileSync(TARGET, "utf8") !== text) {
  console.error(`src/schema.ts is behind docs/openapi.json. Run: ${COMMAND}`);
  process.exitCode = 1;
}
