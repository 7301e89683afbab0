import js from "@eslint/js";

const globals = Object.fromEntries(["Blob", "Buffer", "FormData", "fetch", "process"].map((name) => [name, "readonly"]));

export default [js.configs.recommended, { languageOptions: { globals } }];
