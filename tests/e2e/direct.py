"""Calls over kept connections, for tests that make thousands."""

import base64
from typing import Any

import httpx
from harness import Server
from sdk_support import frame, frames


class Direct:
    def __init__(self, server: Server) -> None:
        self.client = httpx.Client(base_url=server.url, headers={"X-API-Key": server.key}, timeout=300, verify=False)

    def call(self, method: str, path: str, **body: object) -> Any:
        answer = self.client.request(method, path, json=body)
        assert answer.is_success, f"{method} {path}: {answer.status_code} {answer.text}"
        return answer.json() if answer.content else None

    def fork(self, source: str, count: int = 1) -> list[str]:
        children = self.call("POST", "/aenv/v1/fork", source=source, count=count, timeout=86400)
        assert all(child["id"] for child in children), [child["error"] for child in children if child["error"]][:3]
        return [child["id"] for child in children]

    def run(self, sandbox: str, script: str, service: str | None = None) -> str:
        request = frame({"process": {"cmd": "/bin/bash", "args": ["-ec", script]}})
        headers = {"E2b-Sandbox-Id": sandbox} | ({"Aenv-Service": service} if service else {})
        answer = self.client.post("/process.Process/Start", headers=headers, content=request)
        assert answer.is_success, f"{sandbox}: {answer.text}"
        events = [message.get("event", {}) for message in frames([answer.content])]
        pieces = (piece for event in events for piece in event.get("data", {}).values())
        output = b"".join(map(base64.b64decode, pieces)).decode()
        ends = [event["end"]["status"] for event in events if "end" in event]
        assert ends == ["exit status 0"], f"{sandbox}: {ends} {output} {answer.content[-200:]!r}"
        return output.strip()

    def delete(self, sandbox: str) -> None:
        self.call("DELETE", f"/sandboxes/{sandbox}")

    def states(self) -> dict[str, str]:
        return {row["id"]: row["state"] for row in self.call("GET", "/aenv/v1/sandboxes")}
