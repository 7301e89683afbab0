"""Applying a file: what runs again, what a failure shows, and who owns a name."""

import json
import os
import pty
import re
import signal

import pytest
from authoring import SMALL, plan, read, stamp, statuses
from harness import PYTHON, eventually

CHAIN = f"""
template "app" {{
    {SMALL}
    {stamp("first")}
    run "echo one > /version; cat /proc/sys/kernel/random/uuid > /last"
}}
snapshot "warm" from="app" {{ {stamp("warmed")}; }}
"""
APART = f'template "apart" {{ {SMALL}; {stamp("apart")}; }}\n'


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
def test_a_change_to_the_last_step_reruns_only_it_and_what_depends_on_it(team):
    team.apply(CHAIN)
    first, last, warmed = read(team, "warm", "/first", "/last", "/warmed")
    assert {action for action, _ in plan(team, CHAIN).values()} == {"keep"}
    assert team.apply(CHAIN).stderr.strip() == "No changes: 2 up to date."

    changed = CHAIN.replace("echo one", "echo two")
    changes = plan(team, changed)
    assert changes["app"][0] == "update" and re.match(r'step 2 changed: run "?echo two', changes["app"][1])
    assert changes["warm"] == ("update", 'its parent "app" changed')
    team.apply(changed)
    now = read(team, "warm", "/first", "/last", "/warmed", "/version")
    assert (now[0], now[3]) == (first, "two")
    assert now[1] != last and now[2] != warmed


@pytest.mark.quick
def test_a_failed_step_shows_its_output_code_and_place_and_the_last_good_version_serves(team):
    text = CHAIN + 'pool "spares" from="warm" warm=1\n'
    team.apply(text)
    broken = text.replace("echo one > /version", "echo $((6 * 7)) went wrong >&2; exit 23")
    failed = team.apply(broken, "--quiet", "--json", check=False)
    assert failed.returncode == 1
    for part in ("42 went wrong", "exit code 23", "envs.aenv.kdl:5:"):
        assert part in failed.stderr, failed.stderr
    outcomes = {row["name"]: row for row in json.loads(failed.stdout)}
    assert (outcomes["app"]["status"], outcomes["app"]["exit_code"]) == ("failed", 23)
    assert "ok" not in (outcomes["warm"]["status"], outcomes["spares"]["status"])
    for source in ("app", "warm", "spares"):
        assert read(team, source, "/version") == ["one"]


@pytest.mark.quick
def test_target_takes_only_ancestors_and_keep_going_finishes_what_it_can(team):
    team.apply(CHAIN + APART, "--target", "app")
    assert statuses(team) == {"app": "ready"}
    broken = CHAIN + APART + 'snapshot "bad" from="app" { run "false"; }\nsnapshot "after" from="bad"\n'
    done = team.apply(broken, "--keep-going", "--json", check=False)
    outcomes = {row["name"]: row["status"] for row in json.loads(done.stdout)}
    assert outcomes == {"app": "ok", "warm": "ok", "apart": "ok", "bad": "failed", "after": "skipped"}


def test_independent_nodes_run_side_by_side(team):
    # Neither can finish until the other has begun.
    meet = 'mount "board" "/board"; run "touch /board/{0}; until [ -e /board/{1} ]; do sleep 0.05; done" timeout="60s"'
    team.apply(f"""
        volume "board"
        template "app" {{ {SMALL}; }}
        snapshot "left" from="app" {{ {meet.format("left", "right")}; }}
        snapshot "right" from="app" {{ {meet.format("right", "left")}; }}
    """)
    assert statuses(team) == dict.fromkeys(["app", "left", "right"], "ready")


def test_ctrl_c_stops_the_work_and_keeps_the_finished_steps(team):
    text = f'template "slow" {{ {SMALL}; {stamp("kept")}; run "cat /kept; echo waiting; sleep 600"; }}'
    team.file.write_text(text)
    with team.popen("apply", team.file) as apply:
        printed = [line.split()[-1] for line in iter(apply.stderr.readline, "[slow] | waiting\n")]
        apply.send_signal(signal.SIGINT)
        assert "Finished steps are kept" in apply.communicate(timeout=60)[1]
    assert apply.returncode == 130
    eventually(lambda: not team.host("grep -lsx 'sleep.600.' /proc/[0-9]*/cmdline || true"))
    team.apply(text.replace("sleep 600", "true"))
    assert read(team, "slow", "/kept") == printed[-1:]


def test_a_terminal_gets_live_lines_and_a_log_gets_plain_ones(team):
    text = f'template "shown" {{ {SMALL}; run "echo in-the-log; sleep 0.5"; }}'
    logged = team.apply(text).stderr
    assert "[shown] | in-the-log" in logged and "\x1b" not in logged

    team.file.write_text(text.replace("in-the-log", "on-screen"))
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, team.popen("apply", team.file, stderr=theirs, env={"TERM": "xterm"}):
        os.close(theirs)
        drawn = b""
        while b"Applied" not in drawn:
            drawn += screen.read(4096)
    assert b"\x1b[2K" in drawn and b"[shown] |" not in drawn


@pytest.mark.quick
def test_only_prune_removes_and_only_adopt_takes_over(team):
    team.apply(CHAIN + APART + 'volume "kept"')
    (running,) = team.fork("apart")
    assert plan(team, CHAIN)["apart"][0] == "remove"
    team.apply(CHAIN)
    assert "apart" in statuses(team)
    team.apply(CHAIN, "--prune")
    assert "apart" not in statuses(team) and team.sh(running, "echo alive") == "alive"
    assert [volume["name"] for volume in team.api("GET", "/volumes").json()] == ["kept"]
    team.apply(CHAIN, "--prune", "--delete-volumes")
    assert team.api("GET", "/volumes").json() == []

    other = team.file.with_name("other.aenv.kdl")
    other.write_text(CHAIN)
    refusal = team.cli("apply", other, check=False)
    assert refusal.returncode == 1 and "--adopt" in refusal.stderr
    team.cli("apply", other, "--adopt")
    team.cli("destroy", team.file)
    assert statuses(team).keys() == {"app", "warm"}
    team.cli("destroy", other)
    assert statuses(team) == {}


def test_two_projects_use_the_same_names_and_see_nothing_of_each_other(team, server):
    rival = server.project("rival")
    for view, owner in ((team, "ours"), (rival, "theirs")):
        view.apply(f'template "app" {{ {SMALL}; write "/owner" "{owner}"; }}')
    assert (read(team, "app", "/owner"), read(rival, "app", "/owner")) == (["ours"], ["theirs"])
    (sandbox,) = team.fork("app")
    assert rival.json("ls") == []
    for verb in (["exec", sandbox, "true"], ["fork", sandbox], ["rm", sandbox], ["ls", "--project", "default"]):
        assert rival.cli(*verb, check=False).returncode != 0, verb
    rival.cli("rm", "--all")
    rival.cli("destroy", rival.file)
    assert "belongs to project" in rival.apply('project "default"', check=False).stderr
    assert team.sh(sandbox, "cat /owner") == "ours" and statuses(team) == {"app": "ready"}


@pytest.mark.quick
def test_a_projects_limit_refuses_what_does_not_fit_and_a_label_clears_a_run(team):
    name = team.json("status")["project"]
    team.apply(f'project "{name}" {{ limit sandboxes=3; }}\ntemplate "app" {{ {SMALL}; }}')
    team.fork("app", 2, "--label", "run=42")
    kept = team.fork("app", 1, "--label", "run=43")
    refusal = team.api("POST", "/sandboxes", json={"templateID": "app"})
    assert refusal.status_code == 429 and "Retry-After" in refusal.headers
    assert len(team.json("rm", "--label", "run=42")) == 2
    assert [row["id"] for row in team.json("ls")] == kept
    assert len(team.fork("app", 2)) == 2


@pytest.mark.quick
def test_a_secret_reaches_its_step_and_no_layer_snapshot_log_or_record(new_server):
    server, secret = new_server(), "s3cr3t-" + os.urandom(12).hex()
    text = f"""
        template "private" {{
            {SMALL}
            secret "TOKEN"
            run "echo using $TOKEN; echo ${{#TOKEN}} > /length"
            run "echo later=${{TOKEN:-none}} > /later"
            start "exec sleep infinity"
        }}
    """
    assert "TOKEN" in server.apply(text, check=False).stderr
    applied = server.apply(text, "--json", env={"TOKEN": secret})
    assert "using" in applied.stderr and secret not in applied.stderr + applied.stdout
    assert read(server, "private", "/length", "/later") == [str(len(secret)), "later=none"]
    assert "No changes" in server.apply(text, env={"TOKEN": "another value"}).stderr
    server.shutdown()
    assert server.host(f"grep -rlaF later=none {server.home}"), "the search sees what steps wrote"
    assert server.host(f"grep -rlaF {secret} {server.folder} || true") == ""


def test_a_ready_url_may_have_a_query_and_no_path_and_an_idle_end_says_so(team):
    serves = 'start "exec python3 -m http.server 8080"; ready http="http://localhost:8080?x=1" timeout="60s"'
    team.apply(f'template "app" {{ {PYTHON}; {serves}; timeout "10m" idle="1s"; }}')
    (sandbox,) = team.fork("app")
    # Reading its logs would count as a use.
    eventually(lambda: team.json("ls") == [])
    assert "stopped: it was idle for too long" in team.cli("logs", sandbox).stdout
