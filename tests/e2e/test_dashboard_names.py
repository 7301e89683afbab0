"""Names, builds and jobs in the dashboard, in a real browser, and what the command line says of the same."""

import contextlib
import json

import pytest
from authoring import SMALL, read, statuses
from dashboard_support import MARKUP, keys, log_in, row, runs_no_markup, visit
from harness import ROOT, eventually

GOOD = f'template "app" {{ {SMALL}; }}\n'
BROKEN = 'run "echo $((6 * 7)) broken >&2; exit 3"'


def wait_for(name):
    """A step that ends once a test has made that file in the volume `gate`."""
    return f'run "echo waiting for {name}; until [ -e /gate/{name} ]; do sleep 0.1; done"'


@contextlib.contextmanager
def applying(server):
    with server.popen("apply", server.file) as apply:
        try:
            yield apply
        finally:
            apply.kill()


def open_gate(server, name):
    server.cli("fork", "keeper", "--rm", "--", "touch", f"/gate/{name}")


GATE = f'volume "gate" output=#true\ntemplate "keeper" {{ {SMALL}; mount "gate" "/gate"; }}\n'


@pytest.mark.parametrize("how", ["new", "edited", "lazy"])
def test_a_build_that_fails_shows_its_step_its_exit_code_and_its_output(team, page, how):
    log_in(page, team)
    if how == "edited":
        team.apply(GOOD)
    broken = f'template "app" lazy=#{str(how == "lazy").lower()} {{ {SMALL}; run "true"; {BROKEN}; }}'
    assert team.apply(broken, check=False).returncode == (0 if how == "lazy" else 1)
    if how == "lazy":
        assert statuses(team) == {"app": "lazy"}
        assert team.cli("fork", "app", check=False).returncode == 1

    page.shows(f"#active {row('app')}", "failed", "step 2/2")
    page.click(f"#active {row('app')} a")
    page.shows("#outcome", "step 2/2", "exit 3", "Exit code3", "42 broken", "envs.aenv.kdl:1")
    assert ("stands for what it did before" in page.text("#outcome")) == (how == "edited")
    assert "42 broken" in page.texts("#build li")[-1] and 'run "true"' in page.texts("#build li")[-2]

    (listed,) = team.json("template", "ls")
    assert listed["status"] == "error" and "exit code 3" in listed["error"]
    assert all(part in team.cli("logs", "app").stdout for part in ("app: failed", "exit code 3", "| 42 broken"))

    team.apply(GOOD)
    page.shows("#title", "ready")
    assert statuses(team) == {"app": "ready"} and page.text("#outcome") == ""


def test_a_failure_outlives_the_server_and_goes_with_its_file(new_server):
    server = new_server()
    server.apply(GOOD + 'fork "job" from="app" count=2 { run "exit 1"; }\n')
    broken = server.file.read_text() + f'snapshot "bad" from="app" {{ {BROKEN}; }}\nsnapshot "after" from="bad"\n'
    server.apply(broken, check=False)
    rows = server.api("GET", "/aenv/v1/catalog").json()["rows"]
    assert [(it["name"], it["state"], it["depth"]) for it in rows] == [
        ("app", "ready", 0),
        ("bad", "failed", 1),
        ("after", "skipped", 2),
        ("job", "failed", 1),
    ]
    server.shutdown()
    assert statuses(server.start()) == {"app": "ready", "bad": "error", "job": "error"}
    assert server.json("logs", "bad")["build"]["failure"]["output"] == "42 broken"
    server.cli("destroy", server.file)
    server.shutdown()
    assert server.start().api("GET", "/aenv/v1/catalog").json()["rows"] == []


def test_a_builds_steps_and_log_are_shown_as_it_runs(team, page):
    log_in(page, team)
    steps = f'run "echo the first step"; {wait_for("go")}; run "echo the last step"'
    team.file.write_text(GATE + f'snapshot "slow" from="keeper" {{ {steps}; }}')
    with applying(team) as apply:
        page.shows(f"#active {row('slow')}", "building", "step 2/3")
        visit(page, team, "names", "slow")
        eventually(lambda: page.texts("#build .output") == ["the first step", "waiting for go"])
        assert statuses(team)["slow"] == "building" and "step 3/3" not in page.text("#build")
        open_gate(team, "go")
        assert apply.wait() == 0
    page.shows("#title", "ready")
    page.shows("#build", "step 3/3")
    assert page.texts("#build .output") == ["the first step", "waiting for go", "the last step"]
    assert all(time.endswith("s") for time in page.texts("#build .time"))


def test_a_secret_is_masked_in_what_is_kept_of_a_build(team):
    text = f'template "app" {{ {SMALL}; secret "TOKEN"; run "echo token $TOKEN; exit 1"; }}'
    team.apply(text, env={"TOKEN": "hunter2"}, check=False)
    kept = team.cli("logs", "app", "--json").stdout
    assert "token ***" in kept and "hunter2" not in kept


def test_a_jobs_children_are_seen_while_they_run_and_it_fails_if_they_all_do(team, page):
    log_in(page, team)
    steps = f'{wait_for("end")}; run "echo \\"{MARKUP}\\"; exit 5"'
    team.file.write_text(GATE + f'fork "doomed" from="keeper" count=2 {{ {steps}; }}')
    with applying(team) as apply:
        page.shows("#summary", "Running2", "2 for jobs")
        children = eventually(lambda: [it for it in team.json("ls", "--state", "running") if it["state"] == "running"])
        assert [(it["job"], it["index"]) for it in team.json("ls")] == [("doomed", 0), ("doomed", 1)]
        assert "doomed (child 1)" in team.cli("ls").stdout and team.cli("ls", "-q").stdout == ""
        assert team.json("status")["running"] == 2
        visit(page, team, "sandboxes")
        page.shows(row(children[0]["id"]), "doomed", "running")
        visit(page, team, "jobs", "doomed", child=1)
        page.shows("#child", "running", "waiting for end")
        eventually(lambda: "| waiting for end" in team.cli("logs", children[0]["id"]).stdout)
        open_gate(team, "end")
        apply.wait()
    page.shows("#child", "failed", "Exit code5", MARKUP)
    page.shows("#title", "failed")
    page.shows("#outcome", "every child failed")
    assert statuses(team)["doomed"] == "error" and team.json("ls") == [] and runs_no_markup(page)


@pytest.mark.quick
def test_the_tree_search_shows_its_scores_its_picks_and_each_childs_files(team, page):
    log_in(page, team)
    team.file = ROOT / "examples/tree-search/search.aenv.kdl"
    team.cli("apply", team.file)
    results = {job: team.json("results", job) for job in ("round-1", "round-2", "round-3")}
    page.shows(f"#jobs {row('round-2')}", "ready", "4 of 4 ok")
    page.click(f"#jobs {row('round-2')} a")

    page.shows("#picks", "round-1", "round-3", "shortest")
    winner = min(results["round-3"], key=lambda it: it["score"])
    parents = [
        f"Child {index} of {job}, picked by {later}"
        for job, later in [("round-1", "round-2"), ("round-2", "round-3")]
        for index in {it["parent"] for it in results[later]}
    ]
    picked = page.evaluate("[...document.querySelectorAll('.box.picked')].map((it) => it.title)")
    assert set(picked) == {*parents, f"Child {winner['index']} of round-3, picked by shortest", "shortest"}
    assert len(page.texts("#picks path")) == 4 + 4 + 1
    assert sum(int(count or 0) for count in page.texts("#distribution li")) == 4
    best = float(page.texts("#rounds .legend b")[-1].replace(",", ""))
    assert best == pytest.approx(winner["score"], rel=1e-3)

    page.click(".box.picked[title$='by shortest']")
    page.shows("#child", f"Child #{winner['index']}", "tour.json")
    page.click("#child .file button")
    page.shows("#child .files .output")
    assert page.text("#child .files .output").splitlines() == read(team, "shortest", "/work/tour.json")


def test_any_of_2000_lazy_templates_is_found_and_an_idle_page_fetches_next_to_nothing(team, page):
    names = [f"swe-bench-verified-astropy-astropy-issue-{number}-fix" for number in range(2000)]
    team.file.with_name("tasks.jsonl").write_text("".join(json.dumps({"id": it}) + "\n" for it in range(2000)))
    name = names[0].replace("0", "{{task.id}}")
    dataset = f'each "task" jsonl="tasks.jsonl" {{ template "{name}" lazy=#true {{ from template="app"; }} }}\n'
    team.apply(GOOD + dataset)
    log_in(page, team)
    visit(page, team, "names")
    pattern = names[0].replace("0", "*")
    page.shows(row(pattern), "2,000 templates", "2,000 lazy")
    assert keys(page, "#names") == ["app", pattern]

    # An edit above the dataset moves its statement, and a new row is declared from there.
    with open(team.file.with_name("tasks.jsonl"), "a") as tasks:
        tasks.write('{"id": "new"}\n')
    team.apply("// A comment.\n" + GOOD + dataset)
    team.cli("warm", names[7], "--count", 0)
    page.shows(row(pattern), "2,001 templates", "1 ready · 2,000 lazy")
    assert keys(page, "#names") == ["app", pattern]

    page.click(f"{row(pattern)} a")
    page.shows(".pager", "1–50 of 2,001")
    page.click("#search")
    page.type("1999 ASTROPY")
    eventually(lambda: keys(page, "#names") == [names[1999]])
    assert page.ask(f"{row(names[1999])} td", "it.scrollWidth <= it.clientWidth && it.innerText") == names[1999]

    page.call("Network.enable")
    page.reload()
    page.shows(row(names[1999]))
    assert page.fetched() < 300_000
    page.evaluate("new Promise((resolve) => setTimeout(resolve, 5000))")
    assert page.fetched() < 5 * 1000


@pytest.mark.parametrize(
    "path, cause",
    [
        ("catalog?state=green", "expected one of"),
        ("catalog?limit=5000", "at most 1000"),
        ("sandboxes?sort=size", "expected one of"),
        ("sandboxes?run=42", "label=key=value"),
        ("results/any/children?status=good", "not one of"),
    ],
)
def test_a_bad_filter_is_refused_with_the_good_ones(server, path, cause):
    answer = server.api("GET", f"/aenv/v1/{path}")
    assert answer.status_code == 400 and cause in answer.json()["message"]


SEARCH = """
fork "first" from="app" count=3 { run "true"; score "echo $AENV_FORK_INDEX"; }
snapshot "win" from="first" pick="highest" { run "test ! -e /bad"; }
snapshot "tidied" from="win" { run "true"; }
fork "later" from="tidied" count=2 { run "true"; score "echo 7"; }
"""


def test_results_from_an_earlier_pick_are_marked_and_joined_to_no_new_one(team, page):
    def rounds():
        return team.api("GET", "/aenv/v1/results/later/rounds").raise_for_status().json()

    team.apply(GOOD + SEARCH)
    assert [(it["job"], it["is_outdated"]) for it in rounds()] == [("first", False), ("later", False)]
    assert [child["parent"] for child in rounds()[-1]["children"]] == [2, 2]

    edited = SEARCH.replace('"true"; score "echo $', '"touch /bad"; score "echo -$')
    assert team.apply(GOOD + edited, check=False).returncode == 1
    (alone,) = rounds()
    assert alone["is_outdated"] and [child["parent"] for child in alone["children"]] == [None, None]
    log_in(page, team)
    visit(page, team, "jobs", "later")
    page.shows("#outdated", "earlier version")


def test_a_job_shows_its_branches_its_timeouts_its_near_misses_and_that_it_has_more_files(team, page):
    team.apply(
        GOOD
        + """
        fork "first" from="app" count=2 {
            run "mkdir /out; cd /out; touch $(seq 201); sleep $((AENV_FORK_INDEX * 60))" timeout="2s"
            grade { score "echo 0.9999999 1200.4 | cut -d' ' -f$((AENV_FORK_INDEX + 1))"; }
            collect "/out"
        }
        fork "low" from="first" pick="lowest" count=1 { run "true"; score "echo 1"; }
        fork "high" from="first" pick="highest" count=1 { run "true"; score "echo 1"; }
        """
    )
    log_in(page, team)
    visit(page, team, "jobs", "first")
    page.shows("#picks", "first branches into low, high")
    page.shows(f"#children {row(0)}", "≈1")
    page.shows(f"#children {row(1)}", "1,200.4", "timed out")
    assert "is best" not in page.text("#scores")
    visit(page, team, "jobs", "first", child=0)
    page.shows("#child", "These are the first 200")


def test_datasets_that_look_alike_stay_apart_and_what_has_gone_is_not_shown_as_there(team, page):
    team.apply(
        GOOD
        + """
        each "t" { values "one" "two"; template "{{t}}" lazy=#true { from template="app"; }; }
        each "u" { values "six" "ten"; template "{{u}}" lazy=#true { from template="app"; run "true"; }; }
        fork "workers" from="app" count=2
        """
    )
    log_in(page, team)
    visit(page, team, "names")
    eventually(lambda: keys(page, "main") == ["app", "*", "* (2)", "workers"])
    team.delete_sandboxes(team.project_name)
    page.shows(row("workers"), "2 of its 2 children are gone")
    visit(page, team, "names", "workers")
    page.shows("#title", "ready")
    team.cli("destroy", team.file)
    eventually(lambda: not page.texts("#title"))
    page.shows("main", "nothing is named")
