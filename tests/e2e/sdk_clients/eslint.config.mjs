import js from "@eslint/js";

const node = ["Blob", "Buffer", "FormData", "fetch", "process"];
const browser = ["AbortSignal", "URLSearchParams", "document", "history", "location", "setTimeout", "window"];
const globals = Object.fromEntries([...node, ...browser].map((name) => [name, "readonly"]));

export default [js.configs.recommended, { languageOptions: { globals } }];
