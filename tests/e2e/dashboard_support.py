"""What the tests of the dashboard share."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, urlencode

import pytest
from browser import Page, chromium
from harness import Server

MARKUP = "<img src=x onerror=document.title='ran'>"


def watch_for_errors(page: Page) -> None:
    for domain in ("Runtime", "Log"):
        page.call(f"{domain}.enable")


def errors(page: Page) -> list[object]:
    """What scripts threw, and what the page's own policy refused it."""
    page.evaluate("0")
    thrown = [event for event in page.events if event.get("method") == "Runtime.exceptionThrown"]
    logged = [event["params"]["entry"] for event in page.events if event.get("method") == "Log.entryAdded"]
    return thrown + [entry for entry in logged if entry["source"] == "security" and entry["level"] == "error"]


@pytest.fixture
def page(tmp_path: Path) -> Iterator[Page]:
    with chromium(tmp_path) as page:
        page.resize(1440, 900)
        watch_for_errors(page)
        yield page
        assert errors(page) == []


def log_in(page: Page, server: Server) -> None:
    page.open(server.cli("dashboard").stdout.strip())
    page.shows("#summary", "Running")


def visit(page: Page, server: Server, view: str, item: str = "", **params: object) -> None:
    path = "/".join(quote(part, safe="") for part in (server.project_name, view, item) if part)
    page.open(f"{server.url}/dashboard/#/{path}{'?' if params else ''}{urlencode(params)}")


def row(key: object) -> str:
    return f'tr[data-key="{key}"]'


def keys(page: Page, table: str) -> list[str]:
    return list(page.evaluate(f"[...document.querySelectorAll('{table} tr[data-key]')].map((it) => it.dataset.key)"))


def runs_no_markup(page: Page) -> bool:
    return bool(page.evaluate("document.images.length === 0 && document.title !== 'ran'"))
