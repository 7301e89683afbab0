"""Headless Chromium, driven over its debugging pipe."""

import base64
import contextlib
import itertools
import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pytest
from harness import eventually

FLAGS = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--no-proxy-server"]
KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowDown": 40, "/": 191}
SHIFT = 8


class Page:
    def __init__(self, commands: IO[bytes], answers: IO[bytes]) -> None:
        self._commands, self._answers, self._ids = commands, answers, itertools.count(1)
        self._unread, self._session = b"", dict[str, str]()
        self.events: list[Any] = []
        """Of the domains that have been enabled, as of the last call."""
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=target, flatten=True)

    def call(self, method: str, **params: object) -> Any:
        number = next(self._ids)
        self._commands.write(json.dumps({"id": number, "method": method, "params": params, **self._session}).encode())
        self._commands.write(b"\0")
        while (message := self._next_message()).get("id") != number:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def evaluate(self, expression: str) -> Any:
        outcome = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in outcome, outcome
        return outcome["result"].get("value")

    def text(self, selector: str) -> str:
        return str(self.evaluate(f"document.querySelector({json.dumps(selector)})?.textContent ?? ''"))

    def texts(self, selector: str) -> list[str]:
        return list(
            self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((it) => it.textContent)")
        )

    def ask(self, selector: str, expression: str) -> Any:
        """Evaluates an expression in which `it` is the element."""
        return self.evaluate(f"((it) => it && ({expression}))(document.querySelector({json.dumps(selector)}))")

    def shows(self, selector: str, *parts: str) -> None:
        """Waits until the element is there, with all of these in its text."""

        def has_all() -> bool:
            text = self.ask(selector, "it.textContent")
            return text is not None and all(part in text for part in parts)

        try:
            eventually(has_all)
        except AssertionError:
            raise AssertionError(
                f"{selector} lacks some of {parts}. The page has: {self.text('body')[:3000]}"
            ) from None

    def open(self, url: str) -> None:
        self.call("Page.navigate", url=url)

    def reload(self) -> None:
        """Returns once the old page has gone."""
        self.evaluate("window.isOld = true")
        self.call("Page.reload")
        eventually(lambda: not self.evaluate("window.isOld"))

    def resize(self, width: int, height: int) -> None:
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def centre(self, selector: str) -> tuple[float, float]:
        """Waits for the element, and brings it into view."""
        box = "(it.scrollIntoView({block: 'nearest'}), it.getClientRects()[0]?.toJSON())"
        found = eventually(lambda: self.ask(selector, box))
        return found["x"] + found["width"] / 2, found["y"] + found["height"] / 2

    def mouse(self, action: str, at: tuple[float, float], clicks: int = 1) -> None:
        """`action` is `Moved`, `Pressed` or `Released`."""
        button = {} if action == "Moved" else {"button": "left", "clickCount": clicks}
        self.call("Input.dispatchMouseEvent", type=f"mouse{action}", x=at[0], y=at[1], **button)

    def click(self, selector: str, clicks: int = 1) -> None:
        at = self.centre(selector)
        for action in ("Moved", "Pressed", "Released"):
            self.mouse(action, at, clicks)

    def press(self, key: str, modifiers: int = 0) -> None:
        event = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key], "modifiers": modifiers}
        self.call("Input.dispatchKeyEvent", type="keyDown", text={"Enter": "\r", "/": "/"}.get(key, ""), **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def type(self, text: str) -> None:
        self.call("Input.insertText", text=text)

    def fetched(self) -> int:
        """The bytes that have come over the network since the last time, headers too. It needs `Network.enable`."""
        self.evaluate("0")
        sizes: dict[str, int] = {}
        for event in self.events:
            params = event.get("params", {})
            if event.get("method") == "Network.dataReceived":
                sizes[params["requestId"]] = sizes.get(params["requestId"], 0) + params["dataLength"]
            elif event.get("method") == "Network.loadingFinished":
                sizes[params["requestId"]] = params["encodedDataLength"]
        self.events = [event for event in self.events if not event.get("method", "").startswith("Network.")]
        return sum(sizes.values())

    def screenshot(self) -> bytes:
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def _next_message(self) -> Any:
        while b"\0" not in self._unread:
            chunk = self._answers.read(1 << 16)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@contextlib.contextmanager
def chromium(folder: Path, *flags: str) -> Iterator[Page]:
    if not shutil.which("chromium"):
        pytest.skip("Chromium is missing: run tests/setup")
    # It reads descriptor 3 and writes 4.
    command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *FLAGS, *flags]
    command += ["--remote-debugging-pipe", f"--user-data-dir={folder}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdin and process.stdout
        yield Page(process.stdin, process.stdout)
