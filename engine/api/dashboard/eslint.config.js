import js from "@eslint/js";

// tsc knows the browser's globals, and so finds the names that are not defined.
export default [{ ignores: ["vendor"] }, js.configs.recommended, { rules: { "no-undef": "off", eqeqeq: "error" } }];
