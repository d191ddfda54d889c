// Converts between the API's JSON, whose fields are in snake_case, and objects in camelCase.

import { ConnectionFailedError } from "./errors.js";
import { MAP_FIELDS, MAP_LIST_FIELDS } from "./schema.js";

/** Whether a field's keys are data, such as variables, paths or media types, and not field names. */
function holdsMaps(field: string, value: unknown): boolean {
  return (Array.isArray(value) ? MAP_LIST_FIELDS : MAP_FIELDS).includes(field);
}

function snakeCase(name: string): string {
  return name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
}

function camelCase(name: string): string {
  return name.replace(/_[a-z]/g, (pair) => pair.slice(1).toUpperCase());
}

function renameFields(value: unknown, rename: (name: string) => string): unknown {
  if (Array.isArray(value)) return value.map((item) => renameFields(item, rename));
  if (typeof value !== "object" || value === null) return value;
  return Object.fromEntries(
    Object.entries(value).map(([name, field]) => [
      rename(name),
      holdsMaps(snakeCase(name), field) ? field : renameFields(field, rename),
    ]),
  );
}

export function encodeJson(value: unknown): string {
  return JSON.stringify(renameFields(value, snakeCase), (name, field) => {
    // JSON would turn these into null and {}, which the server takes for "use the default".
    if (typeof field === "number" && !Number.isFinite(field)) {
      throw new TypeError(`${camelCase(name)} must be a finite number, not ${field}`);
    }
    if (field instanceof Map) throw new TypeError(`${name} must be a plain object, not a Map`);
    return field;
  });
}

export function decodeJson(text: string): unknown {
  try {
    return renameFields(JSON.parse(text), camelCase);
  } catch (cause) {
    const start = JSON.stringify(text.slice(0, 100));
    throw new ConnectionFailedError(`the response is not JSON, but starts with ${start}`, {
      cause,
    });
  }
}
