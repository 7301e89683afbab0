"""Sandboxes in the dashboard, and the page as a whole, in a real browser."""

import signal

import pytest
from authoring import SMALL
from browser import SHIFT, chromium
from cluster_support import Role, running_cluster
from dashboard_support import MARKUP, errors, keys, log_in, row, runs_no_markup, visit, watch_for_errors
from guests import PROGRAMS, client
from harness import eventually
from image_services import free_address
from test_access import make_certificate

APP = f'template "app" {{ {SMALL}; }}\n'
FOCUSED = "document.activeElement.id || document.activeElement.textContent"


@pytest.fixture
def app(team):
    team.apply(APP)
    return team


def use_terminal(page):
    page.click("#terminal")
    page.shows(".xterm-rows", "#")
    page.type("echo $((6 * 7)) in $AENV_SANDBOX_ID")
    page.press("Enter")
    page.shows(".xterm-rows", "42 in ")


@pytest.mark.quick
def test_sandboxes_are_listed_forked_paused_and_deleted_and_users_text_stays_text(app, page):
    page.open(f"{app.url}/dashboard#key=wrong")
    page.shows("#login", "not valid")
    log_in(page, app)
    assert app.key not in page.evaluate("location.href + JSON.stringify(localStorage) + document.cookie")
    visit(page, app, "sandboxes")
    page.shows("#sandboxes", "no sandbox")

    first, second = app.fork("app", 2, "--label", f"note={MARKUP}")
    app.cli("exec", first, "echo", MARKUP)
    page.shows(row(first), "running", MARKUP, "MiB")
    page.click(f"{row(first)} a")
    page.shows("#commands", 'echo "<img', MARKUP)
    page.shows("#use", "CPU", "memory", "iB")
    use_terminal(page)
    assert runs_no_markup(page)
    page.click("#terminal")
    eventually(lambda: "running" not in [it["status"] for it in app.json("logs", first)["commands"]])

    page.click("#fork")
    page.shows("#forks", "running")
    assert [it["id"] for it in app.json("ls", "--source", first)] == page.texts("#forks code")
    for state in ("paused", "running"):
        page.click("#pause:not([aria-disabled=true])")
        page.shows("#sandbox > header", state)
        assert app.json("ls")[0]["state"] == state
    page.click("#delete:not([aria-disabled=true])")
    page.click("#confirm")
    page.shows("#sandbox > header", "deleted")
    assert [it["id"] for it in app.json("ls", "--search", "ONERROR", "--source", "app")] == [second]

    visit(page, app, "overview")
    page.shows("#latency", "creating", "forking", "pausing", "resuming")


def test_a_command_that_fails_silently_or_is_killed_has_an_entry_with_its_cause(app, page):
    (sandbox,) = app.fork("app")
    log_in(page, app)
    visit(page, app, "sandboxes", sandbox)
    greedy = "x = b'x' * (1 << 30)"
    app.cli("exec", sandbox, "sh", "-c", "exit 7", check=False)
    app.cli("exec", sandbox, "sh", "-c", "kill -9 $$", check=False)
    page.shows("#commands", "kill -9")
    app.cli("exec", sandbox, "python3", "-c", greedy, check=False)
    app.cli("exec", "--timeout", "1s", sandbox, "sleep", "60", check=False)

    page.shows("#commands", "it ran out of time")
    late, hungry, killed, silent = page.texts("#commands li")
    assert "sh -c 'exit 7'" in silent and "exit status 7" in silent
    assert "SIGKILL" in killed and "memory" not in killed
    assert "python3 -c" in hungry and "ran out of memory" in hungry
    assert "sleep 60" in late
    page.shows(row(sandbox), "ran out of memory")
    logs = app.cli("logs", sandbox).stdout
    assert all(part in logs for part in ("$ sh -c 'exit 7'", "exit status 7", "the sandbox ran out of memory"))


def test_looking_at_a_sandbox_does_not_keep_it_alive(team, page):
    team.apply(f'template "brief" {{ {SMALL}; timeout idle="6s"; }}')
    log_in(page, team)
    (sandbox,) = team.fork("brief")
    visit(page, team, "sandboxes", sandbox)
    page.shows("#sandbox", sandbox)
    eventually(lambda: "it was idle for too long" in team.cli("logs", sandbox).stdout)
    page.shows("#events", "it was idle for too long")


def test_output_outlives_a_pause_and_a_deletion(app, page):
    paused, deleted = app.fork("app", 2)
    for sandbox in (paused, deleted):
        app.sh(sandbox, "echo $((6 * 7)) was here")
    # Nobody has looked at either yet.
    app.cli("pause", paused)
    app.cli("rm", deleted)
    log_in(page, app)
    for sandbox, state in [(paused, "paused"), (deleted, "deleted")]:
        visit(page, app, "sandboxes", sandbox)
        page.shows("#sandbox", sandbox, state, "42 was here")
        assert "| 42 was here" in app.cli("logs", sandbox).stdout
    assert [it["state"] for it in app.json("ls")] == ["paused"]

    visit(page, app, "sandboxes", paused)
    page.shows("#sandbox", paused)
    app.cli("rm", paused)
    page.shows("#sandbox", "deleted", "42 was here")
    visit(page, app, "sandboxes", state="deleted")
    eventually(lambda: keys(page, "#sandboxes") == [deleted, paused])


def test_a_reload_keeps_the_view_and_a_frozen_server_brings_a_warning(new_server, page):
    admin = new_server()
    other = admin.project("other")
    other.apply(APP)
    sandbox, _ = other.fork("app", 2)
    log_in(page, admin)
    page.shows("#project", "other")
    page.ask("#project", "(it.value = 'other', it.dispatchEvent(new Event('change')))")
    page.shows("#summary", "Running2")
    visit(page, other, "sandboxes", sandbox, search=sandbox[:8])
    page.shows("#sandbox", sandbox)
    page.reload()
    page.shows("#sandbox", sandbox, "running")
    eventually(lambda: keys(page, "#sandboxes") == [sandbox])
    assert [page.ask(it, "it.value") for it in ("#project", "#search")] == ["other", sandbox[:8]]

    admin.process.send_signal(signal.SIGSTOP)
    try:
        page.shows("#warning", "has not answered")
        assert page.text("#connection") == "not live" and page.ask("main", "getComputedStyle(it).opacity < 1")
    finally:
        admin.process.send_signal(signal.SIGCONT)
    eventually(lambda: page.text("#connection") == "live" and page.text("#warning") == "")

    admin.kill()
    admin.start()
    other.cli("pause", sandbox)
    page.shows(row(sandbox), "paused")


def test_long_output_shows_its_end_in_colour(app, page):
    (sandbox,) = app.fork("app")
    log_in(page, app)
    visit(page, app, "sandboxes", sandbox)
    app.sh(sandbox, r"seq 100000; printf '10%%\r100%%\n\033]0;title\007\033[2K\033[1;31mthe end\033[0m\n'")
    page.shows("#commands .output", "100000\n100%\nthe end")
    assert "\x1b" not in page.text("#commands .output") and "the end of 575 KiB" in page.text("#commands")
    assert page.ask("#commands .output", "it.scrollTop > 0 && it.scrollTop + it.clientHeight >= it.scrollHeight - 1")
    red, green, blue = page.ask(
        "#commands .output :nth-child(2)", r"getComputedStyle(it).color.match(/\d+/g).map(Number)"
    )
    assert red > 150 > max(green, blue)


def test_a_click_a_selection_and_the_focus_survive_rows_that_change(app, page):
    first, second = app.fork("app", 2)
    log_in(page, app)
    visit(page, app, "sandboxes")

    # New rows come at the top, and would push this one away between the press and the release.
    at = page.centre(f"{row(first)} td:nth-child(2)")
    page.mouse("Moved", at)
    page.mouse("Pressed", at)
    (third,) = app.fork("app")
    page.shows(row(third), "running")
    page.mouse("Released", at)
    page.shows("#sandbox > header", first)
    page.mouse("Moved", (1, 1))
    eventually(lambda: keys(page, "#sandboxes") == [third, second, first])

    page.ask(f"{row(second)} code", "getSelection().selectAllChildren(it)")
    app.cli("pause", second)
    app.cli("rm", third)
    page.shows(row(second), "paused")
    assert page.evaluate("getSelection().toString()") == second
    page.evaluate("getSelection().empty()")
    eventually(lambda: keys(page, "#sandboxes") == [second, first])

    page.ask(f"{row(first)} a", "it.focus()")
    (fourth,) = app.fork("app")
    page.shows(row(fourth))
    assert page.evaluate(FOCUSED) == first

    app.sh(first, "(for n in $(seq 9999); do echo line $n; sleep 0.1; done) &")
    page.shows("#commands .output", "line 2")
    selected = page.ask("#commands .output", "(getSelection().selectAllChildren(it), getSelection().toString())")
    app.sh(first, "sleep 1; echo $((6 * 7)) later")
    page.shows("#commands", "42 later")
    assert page.evaluate("getSelection().toString()") == selected
    page.evaluate("getSelection().empty()")
    eventually(lambda: len(page.text("#commands .output")) > len(selected))


def test_the_keyboard_alone_logs_in_finds_a_sandbox_and_acts_on_it(app, page):
    def tab_to(wanted, modifiers=0):
        for _ in range(40):
            page.press("Tab", modifiers)
            if page.evaluate(FOCUSED) == wanted:
                assert page.ask(":focus-visible", "getComputedStyle(it).outlineStyle") != "none"
                return
        pytest.fail(f"Tab does not reach {wanted}")

    app.fork("app")
    older, newer = app.fork("app", 2, "--label", "run=42")
    page.open(f"{app.url}/dashboard/")
    eventually(lambda: page.evaluate("document.activeElement?.id") == "key")
    page.type(app.key)
    page.press("Enter")
    page.shows("#summary", "Running3")
    tab_to("Sandboxes", SHIFT)
    page.press("Enter")
    page.shows("#sandboxes")
    page.press("/")
    page.type("run=42")
    eventually(lambda: keys(page, "#sandboxes") == [newer, older])
    tab_to(newer)
    page.press("ArrowDown")
    page.press("Enter")
    page.shows("#sandbox", older, "Terminal")

    tab_to("terminal")
    page.press("Enter")
    page.shows(".xterm-rows", "#")
    tab_to("delete", SHIFT)
    page.press("Enter")
    tab_to("confirm")
    page.press("Enter")
    page.shows("#sandbox > header", "deleted")
    page.press("Escape")
    eventually(lambda: page.text("#sandbox") == "" and page.evaluate(FOCUSED) in (older, page.text("main")))


def test_sandboxes_are_sorted_by_their_use_and_paged(app, page):
    idle, busy, large = app.fork("app", 3)
    app.sh(busy, "python3 -c 'while 1: pass' &")
    app.sh(
        large, "python3 -c 'import time; x = b\"x\" * (64 << 20); print(1, flush=True); time.sleep(999)' | head -1 &"
    )
    log_in(page, app)
    eventually(lambda: app.json("ls", "--sort", "cpu")[0]["id"] == busy)
    eventually(lambda: app.json("ls", "--sort", "memory")[0]["usage"]["memory_mib"] > 64)
    visit(page, app, "sandboxes", sort="memory")
    eventually(lambda: keys(page, "#sandboxes")[:1] == [large])
    answer = app.api("GET", "/aenv/v1/sandboxes", params={"sort": "newest", "offset": 2, "limit": 5})
    assert ([it["id"] for it in answer.json()], answer.headers["X-Total-Count"]) == ([idle], "3")


def test_a_group_has_commands_for_each_service_and_a_pool_is_plotted(team, page):
    services = "".join(
        f'service "{it}" {{ {SMALL}; start "echo I am {it}; exec sleep 999"; }}\n' for it in ("main", "db")
    )
    team.apply(APP + f'group "shop" {{\n{services}}}\npool "spares" from="app" warm=2 max=5')
    log_in(page, team)
    team.fork("spares")
    page.shows("#pools", "spares", "2 of 2 warm · 1 of 5 out", "warm 2", "out 1")
    (sandbox,) = team.fork("shop")
    team.cli("pause", sandbox)
    visit(page, team, "sandboxes", sandbox)
    page.shows(row(sandbox), "group of main, db")
    page.shows("#commands", "I am main")
    page.click("#sandbox .choices a:last-child")
    page.shows("#commands", "I am db")


def test_a_projects_key_sees_no_other_project_and_nothing_once_it_is_revoked(new_server, page):
    admin = new_server()
    admin.project("secret")
    own = admin.project("own")
    log_in(page, own)
    assert page.texts("#project option") == ["own"]
    visit(page, admin, "sandboxes")
    page.shows("main", "belongs to project")
    page.click("main a")
    page.shows("#summary")
    (made,) = (key for key in admin.api("GET", "/aenv/v1/keys").json() if key["project"] == "own")
    admin.api("DELETE", f"/aenv/v1/keys/{made['id']}").raise_for_status()
    page.shows("#login", "not valid")
    assert page.evaluate("sessionStorage.length") == 0


@pytest.mark.slow
def test_it_works_behind_a_clusters_gateway_with_tls_and_a_projects_key(tmp_path):
    certificate, key = make_certificate(tmp_path, "gateway")
    with running_cluster() as cluster, chromium(tmp_path, "--ignore-certificate-errors") as page:
        watch_for_errors(page)
        page.resize(1440, 900)
        address, settings = free_address(), {"tls_certificate": certificate, "tls_key": key}
        gateway = Role(["serve", "--role", "gateway"], address, database=cluster.stores["database"], **settings)
        cluster.gateways.append(gateway.launch())
        eventually(lambda: "listening" in gateway.log())
        team = cluster.project("team")
        team.apply(APP)

        page.open(f"https://{address}/dashboard/#key={team.key}")
        page.shows("#summary", "Running0")
        (sandbox,) = team.fork("app")
        page.shows("#summary", "Running1")
        assert page.text("#nodes") == ""
        page.open(f"https://{address}/dashboard/#/team/sandboxes/{sandbox}")
        use_terminal(page)
        page.click("#pause")
        page.shows("#sandbox", "paused")
        page.shows("#commands", "42 in ")

        page.open(f"https://{address}/dashboard/#key={cluster.key}")
        page.shows("#nodes", "3 of 3 ready", "all nodes")
        cluster.cli("node", "drain", "c")
        page.shows(f"#nodes {row('c')}", "drained")
        assert errors(page) == []


def test_a_sandboxes_page_on_the_servers_origin_cannot_take_the_dashboards_scope(example):
    (sandbox,) = example.fork("snap")
    program = (PROGRAMS / "wide_worker.py").read_text()
    example.cli("exec", sandbox, "sh", "-c", 'setsid python3 -c "$0" </dev/null >/dev/null 2>&1 &', program)
    own_origin = {"Host": f"9000-{sandbox}.localhost"}
    eventually(lambda: client.get(example.url, headers=own_origin).headers.get("Service-Worker-Allowed") == "/")
    shared = client.get(f"{example.url}/proxy/{sandbox}/9000/")
    assert shared.status_code == 204 and "Service-Worker-Allowed" not in shared.headers


def test_a_terminal_has_its_shell_again_after_a_pause_and_a_restart(new_server, page):
    server = new_server()
    server.apply(APP.replace('"app"', '"twentylettersinaname"'))
    (sandbox,) = server.fork("twentylettersinaname")
    log_in(page, server)
    visit(page, server, "sandboxes", sandbox)
    page.shows(row(sandbox), "twentylettersinaname")
    use_terminal(page)

    def enter(command):
        page.type(command)
        page.press("Enter")

    enter("kept=20; echo set-$kept")
    page.shows(".xterm-rows", "set-20")
    server.cli("pause", sandbox)
    page.shows(".xterm-rows", "paused")
    enter("touch /blind")
    server.cli("resume", sandbox)
    page.shows(".xterm-rows", "Connected again")
    enter("echo first-$((kept + 1))")
    page.shows(".xterm-rows", "first-21")
    server.kill()
    server.start()
    eventually(lambda: page.text(".xterm-rows").count("Connected again") == 2)
    enter("ls /blind; echo second-$((kept + 2))")
    page.shows(".xterm-rows", "No such file", "second-22")
    page.click("#terminal")
    eventually(lambda: all(it["status"] != "running" for it in server.json("logs", sandbox)["commands"]))
