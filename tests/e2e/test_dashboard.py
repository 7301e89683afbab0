"""The dashboard, in a real browser. With AENV_TEST_SCREENSHOT set, it saves the README's picture there."""

import os
from pathlib import Path

import pytest
from browser import chromium
from guests import PROGRAMS, client
from harness import EXAMPLE, ROOT, eventually

MARKUP = "<img src=x onerror=\"document.title='ran'\">"
ROWS = "[...document.querySelectorAll('tr[data-id]')].map((row) => [row.dataset.id, Number(row.dataset.depth)])"


@pytest.fixture
def page(tmp_path):
    with chromium(tmp_path) as page:
        page.call("Emulation.setDeviceMetricsOverride", width=1320, height=760, deviceScaleFactor=1, mobile=False)
        yield page


@pytest.mark.quick
def test_forks_from_the_command_line_appear_and_users_text_stays_text(new_server, page):
    server = new_server()
    page.call("Page.navigate", url=f"{server.url}/dashboard#key=wrong")
    eventually(lambda: "not valid" in page.text("#problem"))
    assert page.evaluate("document.querySelector('main').hidden")

    page.call("Page.navigate", url=server.cli("dashboard").stdout.strip())
    eventually(lambda: "no sandbox" in page.text("#sandboxes"))
    assert server.key not in page.evaluate("location.href + JSON.stringify([localStorage, sessionStorage])")
    for file in (EXAMPLE, ROOT / "examples/tree-search/search.aenv.kdl"):
        server.cli("apply", file)
    eventually(lambda: "4 of 4 warm" in page.text("#pools") and "shortest" in page.text("#graph"))
    assert page.evaluate("document.querySelectorAll('#graph path').length") == 6

    parent, other = server.fork("snap", 2, "--label", "run=42")
    server.sh(parent, "notes add 'tried the first fix'")
    children = server.fork(parent, 4)
    grandchildren = server.fork(children[0], 2)
    server.cli("pause", children[3], other)
    tree = [(parent, 0), (children[0], 1), *((it, 2) for it in grandchildren), *((it, 1) for it in children[1:])]
    eventually(lambda: list(map(tuple, page.evaluate(ROWS))) == [*tree, (other, 0)])
    page.evaluate(f"document.querySelector('[value=\"{parent}\"]').click()")
    eventually(lambda: "tried the first fix" in page.text("#logs") and "pausing" in page.text("#latency"))
    eventually(lambda: page.evaluate("document.querySelectorAll('#latency circle').length") == 8 + 2 + 2)
    if picture := os.environ.get("AENV_TEST_SCREENSHOT"):
        eventually(lambda: page.evaluate("document.querySelector('[aria-pressed=true]') !== null"))
        Path(picture).write_bytes(page.screenshot())

    server.fork("snap", 1, "--label", f"note={MARKUP}")
    server.cli("exec", parent, "echo", MARKUP)
    eventually(lambda: MARKUP in page.text("#sandboxes") and MARKUP in page.text("#logs"))
    assert page.evaluate("[document.images.length, document.title]") == [0, "aenv"]


def test_a_sandboxes_page_on_the_servers_origin_cannot_take_the_dashboards_scope(example):
    (sandbox,) = example.fork("snap")
    program = (PROGRAMS / "wide_worker.py").read_text()
    example.cli("exec", sandbox, "sh", "-c", 'setsid python3 -c "$0" </dev/null >/dev/null 2>&1 &', program)
    own_origin = {"Host": f"9000-{sandbox}.localhost"}
    eventually(lambda: client.get(example.url, headers=own_origin).headers.get("Service-Worker-Allowed") == "/")
    shared = client.get(f"{example.url}/proxy/{sandbox}/9000/")
    assert shared.status_code == 204 and "Service-Worker-Allowed" not in shared.headers
