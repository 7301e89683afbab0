"""Fork graphs: jobs, their results, and rounds that start from the best children."""

import csv
import io
import signal

import pytest
from authoring import SMALL, plan, read
from harness import ROOT

BASE = f'template "app" {{ {SMALL}; }}\n'

# The language's own fork graph. Each attempt leaves its index in a file and in a process's memory.
GRAPH = """
snapshot "snap" from="app" {{
    write "/keeper" "while read -r word </ask; do kept=$kept$word; echo $kept >/answer; done"
    write "/tell" "echo $1 >/ask; cat /answer"
    run "mkfifo /ask /answer"
    start "exec sh /keeper"
}}
fork "attempts" from="snap" count={count} seed=42 {{
    run "echo $AENV_FORK_INDEX >/patch.diff; sh /tell $AENV_FORK_INDEX"
    score "touch /graded; echo grading; echo $((AENV_FORK_INDEX * 5 % {count}))"
    collect "/patch.diff"
}}
fork "refine" from="attempts" pick="highest" keep=2 count={count} {{
    run "test ! -e /graded; echo $AENV_FORK_INDEX >>/patch.diff; sh /tell $AENV_FORK_INDEX >>/patch.diff"
    score "tail -1 /patch.diff"
    collect "/patch.diff"
}}
snapshot "best" from="refine" pick="highest"
"""


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
def test_the_second_round_starts_from_the_two_best_childrens_files_and_memory(team, tmp_path):
    count = 8 if team.backend == "container" else 3
    text = BASE + GRAPH.format(count=count)
    team.apply(text)
    attempts = team.json("results", "attempts")
    assert [(it["index"], it["status"], it["score"]) for it in attempts] == [
        (index, "ok", index * 5 % count) for index in range(count)
    ]
    best = sorted(range(count), key=lambda index: -(index * 5 % count))[:2]

    refined = team.json("results", "refine", "--out", tmp_path)
    patches = [(tmp_path / str(it["index"]) / "patch.diff").read_text().split() for it in refined]
    expected = [[str(parent), str(index), f"{parent}{index}"] for parent in best for index in range(count)]
    assert sorted(patches) == sorted(expected)
    assert [it["parent"] for it in refined] == [int(patch[0]) for patch in patches]
    assert len({it["seed"] for it in attempts + refined}) == 3 * count

    (winner,) = team.json("fork", "best", "--rm", "--", "sh", "/tell", "!")
    assert winner["stdout"] == f"{max(best)}{count - 1}!\n"
    assert team.json("ls") == []
    assert {action for action, _ in plan(team, text).values()} == {"keep"}


@pytest.mark.quick
def test_a_failure_is_a_result_and_neither_it_nor_a_bad_score_is_picked(team):
    team.apply(
        BASE
        + """
        fork "mixed" from="app" count=5 {
            run "echo $AENV_FORK_INDEX >/index; [ $AENV_FORK_INDEX != 0 ] || { echo '=1+1;@SUM(A1)'; exit 9; }"
            score "case $AENV_FORK_INDEX in 1) echo nan;; 2) echo 7;; *) echo -2.5;; esac"
        }
        snapshot "high" from="mixed" pick="highest"
        snapshot "low" from="mixed" pick="lowest"
        """
    )
    results = team.json("results", "mixed")
    assert [it["status"] for it in results] == ["failed", "unscored", "ok", "ok", "ok"]
    assert (results[0]["exit_code"], results[3]["score"]) == (9, -2.5)
    assert (read(team, "high", "/index"), read(team, "low", "/index")) == (["2"], ["3"])

    rows = list(csv.DictReader(io.StringIO(team.cli("results", "mixed", "--csv").stdout)))
    assert [row["score"] for row in rows] == ["", "", "7", "-2.5", "-2.5"]
    assert rows[0]["output"] == "'=1+1;'@SUM(A1)"
    assert team.cli("results", "mixed").stdout.splitlines()[3].split()[:3] == ["2", "ok", "7"]


def board(team):
    return read(team, "viewer", "/board/log")


BOARD = BASE + 'volume "board"\nsnapshot "viewer" from="app" { mount "board" "/board"; }\n'


@pytest.mark.quick
def test_parallel_bounds_the_children_at_work_and_retries_try_again(team):
    step = "echo in >>/board/log; sleep 0.2; echo out >>/board/log; ! mkdir /board/tried-$AENV_FORK_INDEX"
    team.apply(BOARD + f'fork "job" from="viewer" count=4 parallel=2 retries=1 {{ run "{step}"; }}')
    assert [(it["status"], it["attempts"]) for it in team.json("results", "job")] == [("ok", 2)] * 4
    log = board(team)
    assert len(log) == 16
    assert max(log[:end].count("in") - log[:end].count("out") for end in range(len(log))) <= 2


def test_an_interrupted_job_resumes_without_redoing_finished_children_and_rerun_redoes_all(team):
    step = "echo $AENV_FORK_INDEX >>/board/log; [ $AENV_FORK_INDEX -lt 2 ] || [ -e /board/go ] || sleep 600"
    # Otherwise opening the gate would be a change to what the finished children read.
    text = BOARD.replace('volume "board"', 'volume "board" output=#true')
    text += f'fork "job" from="viewer" count=3 parallel=1 seed=1 {{ run "{step}"; score "echo 1"; }}'
    team.file.write_text(text)
    with team.popen("apply", team.file) as apply:
        assert any("2 of 3 children done" in line for line in apply.stderr)
        apply.send_signal(signal.SIGINT)
        apply.communicate(timeout=60)
    team.cli("fork", "viewer", "--rm", "--", "touch", "/board/go")
    team.apply(text)
    results = team.json("results", "job")
    assert [it["status"] for it in results] == ["ok"] * 3
    assert (board(team).count("0"), board(team).count("1")) == (1, 1)

    team.apply(text, "--rerun", "job")
    assert board(team)[-3:] == ["0", "1", "2"]
    assert [it["seed"] for it in team.json("results", "job")] == [it["seed"] for it in results]


@pytest.mark.quick
def test_a_fork_without_steps_keeps_its_children_running(team):
    text = BASE + 'fork "workers" from="app" count=3 { label role="worker"; }'
    team.apply(text)
    first = [row["id"] for row in team.json("ls", "--label", "role=worker")]
    assert len(first) == 3
    team.cli("rm", first[1])
    team.apply(text)
    rows = team.json("ls")
    assert sorted(row["index"] for row in rows) == [0, 1, 2] and {first[0], first[2]} < {row["id"] for row in rows}
    team.cli("destroy", team.file)
    assert team.json("ls") == []


def test_the_tree_search_example_improves_with_each_round(team):
    example = ROOT / "examples/tree-search/search.aenv.kdl"
    team.cli("apply", example)
    scores = [min(it["score"] for it in team.json("results", f"round-{number}")) for number in (1, 2, 3)]
    assert scores[0] > scores[1] >= scores[2]
    (child,) = team.json("fork", "shortest", "--rm", "--", "tour", "length")
    assert float(child["stdout"]) == scores[2]
    team.cli("destroy", example)
