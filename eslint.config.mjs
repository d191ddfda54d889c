import js from "@eslint/js";
import globals from "globals";
import typescript from "typescript-eslint";

const unusedNames = { argsIgnorePattern: "^_", ignoreRestSiblings: true };

export default [
  { ignores: ["target/", "api/clients/typescript/dist/", "api/clients/typescript/src/schema.ts"] },
  js.configs.recommended,
  {
    languageOptions: { globals: globals.nodeBuiltin },
    linterOptions: { reportUnusedDisableDirectives: "error" },
    rules: {
      eqeqeq: "error",
      "no-unused-vars": ["error", unusedNames],
      "no-var": "error",
      "prefer-const": "error",
    },
  },
  {
    files: ["**/*.js", "**/*.cjs"],
    languageOptions: { sourceType: "commonjs", globals: globals.node },
  },
  ...typescript.configs.strict.map((config) => ({ ...config, files: ["**/*.ts"] })),
  {
    files: ["**/*.ts"],
    rules: { "@typescript-eslint/no-unused-vars": ["error", unusedNames] },
  },
];
