"""`grade`, and the jobs of a dataset."""

import csv
import io
import json
import os
import pty
import re
import subprocess

import pytest
from authoring import SMALL, plan, statuses
from harness import eventually

APP = f'template "app" {{ {SMALL}; }}\n'


def rows(count):
    return " ".join(f'"t{number}"' for number in range(count))


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
def test_a_clean_grader_gets_only_what_is_taken_even_after_a_timeout(team, tmp_path):
    team.apply(rf"""{APP}
        fork "job" from="app" count=1 {{
            env PRIVATE="the agent's"
            workdir "/work"
            run "mkdir -p out/deep logs; touch other out/deep/a.txt out/b.txt out/c.bin logs/1.log"
            run "ln -s /etc out/l.txt"
            run "echo 7 >answer; sleep 600" timeout="3s"
            run "echo later >>answer"
            collect "logs/*.log"
            grade from="app" {{
                workdir "/graded"
                take "answer" "/work/out/**/*.txt" "/never/made" "/work/*.none"
                run "(find /work /graded ! -type d | sort; cat answer; echo ${{PRIVATE:-unset}}) >/seen"
                score #"echo '{{"reward": 0.5, "tests": 3}}'"#
                collect "/seen"
            }}
        }}
    """)
    (child,) = team.json("results", "job", "--out", tmp_path / "out")
    assert (child["status"], child["score"], child["timed_out"]) == ("ok", 0.5, True)
    assert (child["scores"], child["files"]) == ({"reward": 0.5, "tests": 3}, ["logs/1.log", "seen"])
    seen = ["/graded/answer", "/work/out/b.txt", "/work/out/deep/a.txt", "7", "later", "unset"]
    assert (tmp_path / "out/0/seen").read_text().split() == seen


def test_a_grader_without_from_has_the_files_and_no_process_and_the_next_round_nothing_of_it(team):
    team.apply(rf"""{APP}
        fork "first" from="app" count=3 {{
            run "echo $AENV_FORK_INDEX >/n; setsid sleep 4321 >/dev/null 2>&1 &"
            grade {{
                write "/hidden" "tests"
                score "! grep -qsa '432[1]' /proc/*/cmdline && cat /n"
            }}
        }}
        fork "second" from="first" pick="highest" count=1 {{
            score "test ! -e /hidden && grep -qsa '432[1]' /proc/*/cmdline && cat /n"
        }}
    """)
    assert [child["score"] for child in team.json("results", "first")] == [0, 1, 2]
    assert [(child["parent"], child["score"]) for child in team.json("results", "second")] == [(2, 2)]
    refused = team.apply(team.file.read_text().replace("highest", "lowest"), check=False)
    assert "was not kept: use --rerun first" in " ".join(refused.stderr.replace("│", "").split())
    team.cli("apply", team.file, "--rerun", "fi*")
    assert [child["score"] for child in team.json("results", "second")] == [0]


def test_a_change_to_the_grader_runs_the_job_again(team):
    text = APP + f'template "judge" {{ {SMALL}; write "/points" "1"; }}\n'
    text += 'fork "job" from="app" count=1 { grade from="judge" { take "/none"; score "cat /points"; } }'
    team.apply(text)
    changed = text.replace('"1"', '"2"')
    assert plan(team, changed)["job"][0] == "update"
    team.apply(changed)
    assert team.json("results", "job")[0]["score"] == 2


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ('grade { run "true"; }', "has no `score`"),
        ('grade { take "/a"; score "echo 1"; }', "only for a `grade` with `from=`"),
        ('score "echo 1"; grade { score "echo 1"; }', "either `score` or `grade`"),
        ('grade { score "echo 1"; }; run "true"', "cannot follow `grade`"),
        ('grade from="job" { take "/a"; score "echo 1"; }', "is a fork"),
    ],
)
def test_a_wrong_grade_is_explained(team, block, words):
    assert words in team.apply(f'{APP}fork "job" from="app" count=1 {{ {block}; }}', check=False).stderr


def test_a_datasets_jobs_share_one_bound_and_only_the_latest_tasks_stay_built(own_server):
    own_server.apply(
        rf"""
        volume "log"
        each "task" {{
            values {rows(70)}
            template "{{{{task}}}}" lazy=#true {{ {SMALL}; write "/task" "{{{{task}}}}"; }}
            fork "try-{{{{task}}}}" from="{{{{task}}}}" count=1 {{
                mount "log" "/log"
                score "mkdir /log/$AENV_SANDBOX_ID; sleep 0.1; ls /log | wc -l; rmdir /log/$AENV_SANDBOX_ID"
            }}
        }}""",
        *("--parallel", 3),
    )
    assert 1 < max(child["score"] for child in own_server.json("results", "try-*")) <= 3
    built = [name for name, status in statuses(own_server).items() if re.fullmatch(r"t\d+", name) and status == "ready"]
    assert len(built) == 64
    assert own_server.sh(own_server.fork("t0")[0], "cat /task") == "t0"


def test_a_run_that_is_killed_half_way_redoes_no_finished_child(own_server):
    own_server.file.write_text(rf"""{APP}
        each "task" {{
            values {rows(12)}
            fork "try-{{{{task}}}}" from="app" count=4 {{
                run "cat /proc/sys/kernel/random/uuid; sleep 0.3"
                grade {{ score "echo 1"; }}
            }}
        }}""")

    def outputs():
        shown = own_server.cli("results", "try-*", "--json", check=False).stdout or "[]"
        return {(child["job"], child["index"]): child["output"] for child in json.loads(shown)}

    with own_server.popen("apply", own_server.file, "--parallel", 4, "--quiet") as client:
        eventually(lambda: len(outputs()) >= 12)
        own_server.kill()
        client.wait(60)
    own_server.start()
    before = outputs()
    assert 12 <= len(before) < 48
    (summary,) = own_server.json("results", "try-*", "--summary")
    assert summary["unfinished"] > 0 and (summary["children"], summary["mean"]["value"]) == (len(before), 1)
    own_server.cli("apply", own_server.file)
    after = outputs()
    assert len(after) == 48 and before.items() <= after.items()


def test_the_summary_counts_a_failure_as_zero_and_a_terminal_gets_one_bar(team):
    team.file.write_text(rf"""{APP}
        each "task" {{
            values {rows(9)}
            fork "try-{{{{task}}}}" from="app" count=2 {{
                label first="{{{{task}}}}" suite="=all"
                env TASK="{{{{task}}}}"
                run "test $TASK$AENV_FORK_INDEX != t01"
                score "test $TASK = t0 && echo 1 || echo 0"
            }}
        }}""")
    ours, theirs = pty.openpty()
    with team.popen("apply", team.file, stderr=theirs, stdout=subprocess.DEVNULL, env={"TERM": "xterm"}) as client:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while True:
                screen += os.read(ours, 4096)
    os.close(ours)
    assert client.returncode == 0, screen.decode()
    assert re.search(r"of 18 children +mean 0\.\d+,.* left", screen.decode()) and "[try-" not in screen.decode()

    (summary,) = team.json("results", "try-t[01]", "--summary")
    assert (summary["jobs"], summary["children"], summary["failed"], summary["k"]) == (2, 4, 1, 2)
    assert summary["mean"] == {"value": 0.25, "standard_error": 0.25}
    assert summary["pass_at_k"] == {"value": 0.5, "standard_error": 0.5}
    table = team.cli("results", "try-*", "--summary", "--by", "suite", "--csv").stdout
    assert [row["group"] for row in csv.DictReader(io.StringIO(table))] == ["'=all"]
    for flags, words in [
        (["nothing-*"], "no job matches"),
        (["try-*", "--summary", "--by", "x"], "no job has the label"),
    ]:
        assert words in team.cli("results", *flags, check=False).stderr


def test_take_gives_the_grader_the_agents_tree_and_nothing_that_the_agent_may_not_read(team, tmp_path):
    files = "mkdir -p /src/kind; touch /src/gone /src/kept /src/kind/inner; ln -s kept /src/link; chown -R nobody /src"
    template = f'template "app" {{ {SMALL}; run "echo 42 >/answer; chmod 600 /answer; {files}"; user "nobody"; }}'
    team.apply(rf"""{template}
        fork "job" from="app" count=1 {{
            run "cd /src; rm -r gone kind; touch kind; ln -s /answer /tmp/out; echo agent >/tmp/report"
            collect "/tmp/report"
            grade from="app" {{
                take "/src" "/tmp/out"
                score "(cat /tmp/out; find /src ! -type d | sort) >/tmp/report; echo 1"
                collect "/tmp/report"
            }}
        }}
    """)
    (child,) = team.json("results", "job", "--out", tmp_path)
    assert (child["score"], (tmp_path / "0/tmp/report").read_text()) == (1, "agent\n")
    assert (tmp_path / "0/grade/tmp/report").read_text().split() == ["/src/kept", "/src/kind", "/src/link"]


def test_a_summary_leaves_out_jobs_that_the_file_has_changed_or_dropped(team):
    def job(name, score, source="app"):
        return f'fork "try-{name}" from="{source}" count=1 {{ score "echo {score}"; }}\n'

    def mean():
        (summary,) = team.json("results", "try-*", "--summary")
        return summary["children"], summary["mean"]["value"]

    whole = APP + job("kept", 1) + job("changed", 2) + job("dropped", 6)
    team.apply(whole)
    broken = f'template "broken" lazy=#true {{ {SMALL}; run "false"; }}\n'
    assert team.apply(APP + broken + job("kept", 1) + job("changed", 0, "broken"), check=False).returncode == 1
    assert mean() == (1, 1) and "Jobs left out" in team.cli("results", "try-*").stderr
    assert "from before" in team.cli("results", "try-changed").stderr
    team.apply(whole)
    assert mean() == (3, 3)
