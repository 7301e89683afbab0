"""A file does what it says, wherever it is applied from, and whatever has changed under it."""

import json
import shutil

import pytest
from authoring import SMALL, plan, read, stamp, statuses
from harness import eventually
from image_services import run
from programs.internet import ECHO
from test_dev import dev
from test_network import DESTINATIONS, stand_in_internet

APP = f'template "app" {{ {SMALL}; }}\n'


def output(server, source, script):
    return server.json("fork", source, "--rm", "--", "sh", "-c", script)[0]["stdout"].splitlines()


def scores(server, job):
    return [row["score"] for row in server.json("results", job)]


def changed(server, text):
    return {name: reason for name, (action, reason) in plan(server, text).items() if action != "keep"}


@pytest.mark.quick
def test_variables_expand_as_in_a_dockerfile_and_a_datasets_text_never_does(team):
    team.file.with_name("rows.jsonl").write_text(json.dumps({"text": "$PATH ${HOME}\\"}))
    team.apply(
        f"""
        var "given"
        each "row" jsonl="rows.jsonl" {{
            template "app" {{
                {SMALL}
                env VENV="/opt/venv"
                env PATH="$VENV/bin:$PATH" TEXT="{{{{row.text}}}}$VENV" GIVEN="{{{{given}}}}" PRICE=#"\\$VENV"#
                env OTHER="${{UNSET:-default}}"
                write "$VENV/bin/hello" "echo hello"
                workdir "$VENV"
                run "chmod +x bin/hello && ls"
            }}
        }}
        """,
        "--var=given=$VENV",
    )
    printed = output(team, "app", "hello; pwd; printenv TEXT GIVEN PRICE OTHER")
    assert printed == ["hello", "/opt/venv", "$PATH ${HOME}\\/opt/venv", "$VENV", "$VENV", "default"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('var "v" default=1\nsnapshot "s" from="base" { run "echo {{v}}"; }', "not expanded inside a command"),
        ('fork "f" from="base" count=1 { score "sh /grade"; write "/grade" "echo 1"; }', "cannot follow `score`"),
        ('fork "f" from="base" count=10001', "at most 10000"),
        ('template "t" { from image="example.com/Team/App"; }', "lower case"),
        ('snapshot "s" from="base" { copy "." "/here" { exclude "[a"; }; }', "is no pattern"),
    ],
)
def test_check_refuses_what_would_not_do_as_it_says(team, text, complaint):
    team.file.write_text(text)
    checked = team.cli("check", team.file, "--json", check=False)
    assert checked.returncode == 1 and complaint in json.loads(checked.stdout)[0]["message"]


def test_the_block_of_score_runs_after_the_capture(team):
    team.file.with_name("grade").write_text("echo $((AENV_FORK_INDEX + BONUS))")
    text = f"""{APP}
        fork "job" from="app" count=2 {{
            run "test ! -e /grade"
            score "sh /grade" {{ copy "grade" "/grade"; env BONUS=10; }}
        }}
        snapshot "best" from="job" pick="highest"
    """
    team.apply(text)
    assert scores(team, "job") == [10, 11]
    assert output(team, "best", "ls /grade || echo absent$BONUS") == ["absent"]
    team.file.with_name("grade").write_text("echo 5")
    assert changed(team, text).keys() == {"job", "best"}


def test_a_spreadsheets_numbers_and_total_give_the_clean_files_result(team):
    text = (
        'each "r" csv="sizes.csv" { template "{{r.name}}" lazy=#true { from template="base"; memory "{{r.gb}}g"; }; }'
    )
    sizes = team.file.with_name("sizes.csv")
    sizes.write_text("name,gb\nsmall,1.5\nlarge,4\n")
    team.apply(text)
    for saved in [
        "name;gb\nsmall;1,5\nlarge;4\n",
        "name,gb\nsmall,1.5E+00\nlarge,4\n",
        "name,gb\nsmall,1.5\nlarge,4\nTotal,5.5",
    ]:
        sizes.write_text(saved)
        assert changed(team, text) == {}, saved


READERS = f"""{APP}
volume "data"
snapshot "viewer" from="app" {{ mount "data" "/data"; }}
snapshot "loaded" from="viewer" {{ run "cat /data/in/* >/loaded || true"; }}
snapshot "lazy" from="viewer" lazy=#true {{ run "cat /data/in/* >/loaded || true"; }}
fork "first" from="loaded" count=1 {{ run "echo first >>/data/log"; score "cat /data/in/* || echo 0"; }}
fork "second" from="first" pick="highest" count=1 {{ run "echo second >>/data/log"; score "grep . /loaded || echo 0"; }}
"""


@pytest.mark.quick
def test_a_changed_volume_runs_again_what_read_it_and_their_own_writes_do_not(team):
    team.apply(READERS)
    assert (scores(team, "first"), changed(team, READERS)) == ([0], {})
    assert read(team, "lazy", "/loaded") == []
    for value in (1, 2):
        output(team, "viewer", f"mkdir -p /data/in; echo {value} >/data/in/it; touch -d @0 /data/in/it")
        changes = changed(team, READERS)
        assert changes.keys() == {"loaded", "lazy", "first", "second"} and 'volume "data"' in changes["loaded"]
        team.apply(READERS)
        assert (scores(team, "first"), scores(team, "second")) == ([value], [value])
        assert read(team, "lazy", "/loaded") == [str(value)]
        assert changed(team, READERS) == {}
    output(team, "viewer", "rm /data/log")
    assert changed(team, READERS.replace('volume "data"', 'volume "data" output=#true')) == {}


@pytest.mark.quick
def test_a_write_from_outside_during_a_job_runs_it_again_and_its_own_writes_do_not(team):
    step = "echo ran >>/data/log; until ls /data | grep -q go; do sleep 0.1; done; echo ended >>/data/log"
    declared = APP + 'volume "data"\n'
    text = declared + f'fork "job" from="app" count=1 {{ mount "data" "/data"; run "{step}"; }}'
    team.apply(declared)
    (listed,) = team.api("GET", "/volumes").raise_for_status().json()
    volume = team.api("GET", f"/volumes/{listed['volumeID']}").raise_for_status().json()

    def content(method, path):
        headers = {"Authorization": f"Bearer {volume['token']}"}
        return team.api(method, f"/volumecontent/{volume['volumeID']}/file", params={"path": path}, headers=headers)

    team.file.write_text(text)
    with team.popen("apply", team.file) as applying:
        try:
            eventually(lambda: content("GET", "/log").is_success)
            content("PUT", "/go").raise_for_status()
            assert applying.wait(180) == 0
        finally:
            applying.kill()
    changes = changed(team, text)
    assert changes.keys() == {"job"} and 'volume "data"' in changes["job"]

    team.apply(text)
    assert changed(team, text) == {}, "this time only the job wrote"
    assert content("GET", "/log").text.split() == ["ran", "ended"] * 2


def test_jobs_that_write_to_one_volume_come_to_rest(team):
    job = 'fork "{0}" from="app" count=1 {{ mount "data" "/data"; run "echo {0} >>/data/log"; }}\n'
    text = APP + 'volume "data"\n' + job.format("left") + job.format("right")
    team.apply(text)
    assert changed(team, text) == {}
    edited = text.replace("echo left", "echo edited")
    team.apply(edited)
    assert changed(team, edited).keys() == {"right"}
    team.apply(edited)
    assert changed(team, edited) == {}


def fetch(name):
    """A step that notes whether it could reach a stand-in for the internet."""
    return f'run "(: <>/dev/tcp/{DESTINATIONS["a"]}/{ECHO} && echo open || echo closed) >/{name}"'


CLOSED = '{ deny "0.0.0.0/0"; }'


def test_a_tighter_build_network_builds_again(team):
    text = f"""
        template "app" {{ {SMALL}; RULES; {fetch("template")}; }}
        template "bare" {{ {SMALL}; }}
        snapshot "snap" from="bare" {{ RULES; {fetch("snapshot")}; }}
    """
    with stand_in_internet(team):
        for rules, expected in [("{}", "open"), (CLOSED, "closed")]:
            team.apply(text.replace("RULES", f"build-network {rules}"))
            assert read(team, "app", "/template") + read(team, "snap", "/snapshot") == [expected] * 2


def test_a_build_is_no_more_open_than_its_source_unless_it_says_so(team):
    text = f"""
        template "app" {{ {SMALL}; network RULES; }}
        snapshot "between" from="app"
        snapshot "snap" from="between" {{ network {{}}; {fetch("it")}; }}
        template "derived" {{ from template="app"; {fetch("it")}; }}
        snapshot "opened" from="app" {{ build-network {{}}; {fetch("it")}; }}
    """
    with stand_in_internet(team):
        for rules, expected in [("{}", "open"), (CLOSED, "closed")]:
            team.apply(text.replace("RULES", rules))
            assert [read(team, name, "/it") for name in ("snap", "derived", "opened")] == [[expected]] * 2 + [["open"]]


POOL = 'pool "spares" from="app" warm=0\n'


@pytest.mark.parametrize("flags", [[], ["--adopt"]])
def test_a_copy_of_a_file_is_the_same_file(team, tmp_path, flags):
    kept = f'volume "data"\ntemplate "app" {{ {SMALL}; {stamp("it")}; }}\n'
    team.apply(kept + POOL)
    built = read(team, "app", "/it")
    team.file = tmp_path / team.file.name
    assert plan(team, kept, *flags)["spares"][0] == "remove"
    team.apply(kept, "--prune", *flags)
    assert (statuses(team), read(team, "app", "/it")) == ({"app": "ready"}, built)


def test_a_clone_is_the_same_file_however_it_is_edited_and_a_namesake_is_not(team, tmp_path):
    lazy = 'template "{}" lazy=#true {{ from debian="{}"; }}\n'
    first, clone, name = tmp_path / "first", tmp_path / "clone", team.file.name
    for folder in (first, first / "other"):
        folder.mkdir()
        (folder / name).write_text(lazy.format("app", "bookworm") + lazy.format("old", "bookworm"))
    git = ["git", "-C", first, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Begin"], ["clone", first, clone]):
        run(*git, *arguments)
    team.cli("apply", first / name)

    team.file.write_text(lazy.format("app", "sid"))
    for namesake in (clone / "other" / name, team.file):
        assert "--adopt" in team.cli("apply", namesake, check=False).stderr
    (clone / name).write_text(lazy.format("renamed", "trixie"))
    team.cli("apply", clone / name, "--prune")
    assert statuses(team).keys() == {"renamed"}
    shutil.rmtree(clone)
    team.cli("destroy", first / name)
    assert statuses(team) == {}


def test_dev_refuses_to_run_a_name_that_the_file_has_dropped(team):
    team.file.write_text(APP)
    with dev(team, "--run", "app", "--", "echo", "it ran") as session:
        session.wait_for("Waiting for a change")
        team.file.write_text(APP.replace('"app"', '"apps"'))
        printed = session.wait_for("Waiting for a change")
    assert "declares no such name" in printed and "it ran" not in printed


@pytest.mark.both
@pytest.mark.slow_in_lab
@pytest.mark.parametrize(("rest", "program"), [("", "its program (pid "), ("; exit 3", '"python3 -c')])
def test_a_step_that_runs_out_of_memory_says_so(team, rest, program):
    hog = "python3 -c '[bytearray(1) * 2**20 for _ in range(999)]'"
    failed = team.apply(f'template "hog" {{ {SMALL}; run "{hog}{rest}"; }}', "--json", check=False)
    error = json.loads(failed.stdout)[0]["error"]
    cause = error.partition('": ')[2]
    assert cause.startswith(program) and "ran out of its 128 MiB of memory" in cause and "`memory`" in cause, error
    assert "python3" in error and "signal 9" not in error
