"""What the dashboard costs in Chromium with 50,000 names and 10,000 sandboxes, beside a hundredth as many.

AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/dashboard.py

The names are real lazy templates. So many sandboxes do not fit on one host: the newest 50, which fill the first page,
really run, and the others are copies of the records of one that was really paused, each with an id and labels of its
own. The server takes those for paused sandboxes, and lists and searches them as it does any.
"""

import argparse
import contextlib
import json
import secrets
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from browser import Page, chromium  # noqa: E402
from harness import PYTHON, Server, eventually  # noqa: E402

FILE = f"""
template "app" {{ {PYTHON}; cpus 1; memory "128MiB"; }}
each "task" jsonl="tasks.jsonl" {{
    template "swe-bench-verified-{{{{task.id}}}}" lazy=#true {{
        from template="app"
        env COMMIT="{{{{task.commit}}}}"
        run "git -C /testbed checkout $COMMIT"
    }}
}}
"""
# Gives the time at which the page first has such an element.
UNTIL = """
window.until = (selector) => new Promise((resolve) => {
  const check = () => document.querySelector(selector) && (observer.disconnect(), resolve(performance.now()));
  const observer = new MutationObserver(check);
  observer.observe(document, { childList: true, subtree: true, attributes: true });
  check();
});
window.drawn = until("#summary, tbody tr");
"""
SEARCH = """(async (words, selector) => {
  const [box, began] = [document.getElementById("search"), performance.now()];
  box.value = words;
  box.dispatchEvent(new Event("input"));
  return (await until(selector)) - began;
})"""
COPY = "c0py"


def copy_records(server: Server, original: str, count: int) -> None:
    """While no server runs."""
    ids = [f"{COPY}{secrets.token_hex(8)}" for _ in range(count)]
    for name in ("catalog", "journal"):
        with contextlib.closing(sqlite3.connect(server.home / f"{name}.db")) as database, database:
            (record,) = database.execute("SELECT record FROM sandboxes WHERE id = ?", (original,)).fetchone()
            rows = ((it, record.replace(original, it).replace("original", f"{n}-x")) for n, it in enumerate(ids))
            database.executemany("INSERT INTO sandboxes VALUES (?, ?)", rows)


def drop_copies(server: Server) -> None:
    for name in ("catalog", "journal"):
        with contextlib.closing(sqlite3.connect(server.home / f"{name}.db")) as database, database:
            database.execute("DELETE FROM sandboxes WHERE id LIKE ?", (f"{COPY}%",))


@contextlib.contextmanager
def populated(names: int, sandboxes: int, running: int) -> Iterator[Server]:
    with contextlib.closing(Server()) as server:
        rows = (json.dumps({"id": f"repository-{row}-x", "commit": f"{row:040x}"}) for row in range(names - 1))
        (server.folder / "tasks.jsonl").write_text("\n".join(rows))
        server.start().apply(FILE)
        (original,) = server.fork("app", 1, "--label", "rollout=original")
        server.cli("pause", original)
        server.shutdown()
        copy_records(server, original, sandboxes - running - 1)
        try:
            server.start().fork("app", running)
            status = server.json("status")
            assert (status["running"], status["paused"]) == (running, sandboxes - running)
            assert sum(server.api("GET", "/aenv/v1/catalog").json()["counts"].values()) == names
            yield server
        finally:
            # Deleting them one by one would take minutes.
            if server.is_running():
                server.kill()
            drop_copies(server)
            server.start()


def load(page: Page, server: Server, view: str) -> float:
    """Milliseconds from the start of a navigation to the view's data, with nothing cached."""
    page.open("about:blank")
    eventually(lambda: page.evaluate("location.href") == "about:blank")
    page.fetched()
    page.open(f"{server.url}/dashboard/#/default/{view}")
    return float(eventually(lambda: page.evaluate("window.drawn")))


def measure(page: Page, server: Server) -> dict[str, float]:
    costs = {}

    def note(title: str, millis: float) -> None:
        # What the view goes on to ask for counts too.
        time.sleep(1)
        costs[f"{title}, ms"], costs[f"{title}, kB"] = millis, page.fetched() / 1000

    def search(words: str, selector: str) -> float:
        return float(page.evaluate(f"{SEARCH}({json.dumps(words)}, {json.dumps(selector)})"))

    note("first view", load(page, server, "overview"))
    note("first view of names", load(page, server, "names"))
    note("search for one name", search("repository-7-x", 'tr[data-key$="-7-x"]'))
    note("search for every name", search("verified", "tbody tr:nth-child(50)"))
    note("first view of sandboxes", load(page, server, "sandboxes"))
    note("search for one sandbox", search("rollout=7-x", "tbody tr:only-child"))
    return costs


def measure_idle(page: Page, server: Server, seconds: int) -> dict[str, float]:
    costs = {}
    newest = server.json("ls", "--sort", "newest", "--limit", 1)[0]["id"]
    for title, view in [("overview", "overview"), ("sandboxes, one open", f"sandboxes/{newest}")]:
        load(page, server, view)
        time.sleep(3)
        page.fetched()
        time.sleep(seconds)
        costs[f"idle on {title}, B/s"] = page.fetched() / seconds
    return costs


def medians(servers: list[Server], rounds: int, one: Callable[[Server], dict[str, float]]) -> list[dict[str, float]]:
    """The servers take turns, so that both meet the same noise."""
    runs = [[one(server) for server in servers] for _ in range(rounds)]
    return [{name: statistics.median(run[name] for run in own) for name in own[0]} for own in zip(*runs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", type=int, default=50_000, help="at least 6,000")
    parser.add_argument("--sandboxes", type=int, default=10_000, help="at least 100 times (--running + 9)")
    parser.add_argument("--running", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--idle", type=int, default=30, help="seconds")
    options = parser.parse_args()
    with (
        populated(options.names // 100, options.sandboxes // 100, options.running) as small,
        populated(options.names, options.sandboxes, options.running) as large,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        chromium(Path(folder)) as page,
    ):
        page.resize(1440, 900)
        page.call("Page.enable")
        page.call("Page.addScriptToEvaluateOnNewDocument", source=UNTIL)
        page.call("Network.enable")
        page.call("Network.setCacheDisabled", cacheDisabled=True)
        for server in (small, large):
            page.open(server.cli("dashboard").stdout.strip())
            page.shows("#summary")
        busy = medians([small, large], options.rounds, lambda server: measure(page, server))
        idle = medians([small, large], 1, lambda server: measure_idle(page, server, options.idle))
    print(f"{'':36}{'a hundredth':>12}{'all':>12}{'ratio':>8}")
    for first, second in (busy, idle):
        for name in first:
            print(f"{name:36}{first[name]:12.1f}{second[name]:12.1f}{second[name] / first[name]:8.2f}")


if __name__ == "__main__":
    main()
