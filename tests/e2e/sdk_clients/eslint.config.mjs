import js from "@eslint/js";

const node = ["Blob", "Buffer", "FormData", "fetch", "process"];
const globals = Object.fromEntries(node.map((name) => [name, "readonly"]));

export default [js.configs.recommended, { languageOptions: { globals } }];
