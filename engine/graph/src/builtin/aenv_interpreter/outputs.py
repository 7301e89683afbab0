"""From Jupyter's messages to the lines that E2B's SDKs read."""

import re
import time
from typing import Any

from .formatting import TABLE_TYPE
from .kernel import Message

Output = dict[str, Any]

FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    TABLE_TYPE: "data",
}
ONE_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+["]""")


def translate(message: Message) -> Output | None:
    content = message["content"]
    match message["msg_type"]:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_result" | "display_data" | "update_display_data" as kind:
            return result(content["data"], is_main=kind == "execute_result")
        case "error":
            return error(content["ename"], content["evalue"], "\n".join(content["traceback"]))
    return None


def result(bundle: dict[str, Any], is_main: bool) -> Output:
    output = {FIELDS[kind]: value for kind, value in bundle.items() if kind in FIELDS}
    extra = {kind: value for kind, value in bundle.items() if kind not in FIELDS}
    text = output.get("text")
    # Code written for E2B expects a string's text without its quotes.
    if isinstance(text, str) and ONE_STRING.fullmatch(text):
        output["text"] = text[1:-1]
    for kind in ("png", "jpeg", "pdf"):
        if isinstance(output.get(kind), str):
            output[kind] = output[kind].strip()
    return {"type": "result", "is_main_result": is_main, "extra": extra, **output}


def error(name: str, value: str, traceback: str = "") -> Output:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}
