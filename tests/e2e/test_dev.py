"""`aenv dev`, as someone at an editor meets it."""

import contextlib
import signal

import pytest
from authoring import SMALL, read, stamp
from harness import eventually

FILE = f"""
template "app" {{
    {SMALL}
    {stamp("before")}
    copy "src" "/src"
    {stamp("after")}
}}
pool "spares" from="app" warm=1
"""


def save_by_rename(path, text):
    draft = path.with_name(path.name + ".swp")
    draft.write_text(text)
    draft.replace(path)


class Dev:
    def __init__(self, team, log):
        self.team, self.log, self.seen = team, log, 0
        self.project = team.json("status")["project"] + ".dev"

    def wait_for(self, words):
        """Returns what it has printed since the last wait, up to these words."""
        end = eventually(lambda: self.log.read_text().find(words, self.seen) + 1) + len(words)
        start, self.seen = self.seen, end - 1
        return self.log.read_text()[start:end]

    def claim(self):
        flags = ["--project", self.project, "--rm", "--", "cat", "/before", "/src/greeting", "/after"]
        return self.team.json("fork", "spares", *flags)[0]["stdout"].split()

    def pool(self):
        return self.team.json("status", "--project", self.project)["pools"][0]


@contextlib.contextmanager
def dev(team, *flags):
    log = team.file.with_name("dev.log")
    with open(log, "w") as output, team.popen("dev", team.file, *flags, stdout=output, stderr=output) as process:
        try:
            yield Dev(team, log)
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(120)
            print(log.read_text())
            team.cli("destroy", team.file, "--dev")
    assert process.returncode == 0


@pytest.mark.quick
def test_an_edit_reruns_only_later_steps_and_a_broken_save_leaves_the_old_version_serving(team):
    greeting = team.file.with_name("src") / "greeting"
    greeting.parent.mkdir()
    greeting.write_text("hello\n")
    team.apply(FILE)
    with dev(team) as session:
        session.wait_for("Waiting for a change")
        before, _, after = session.claim()

        eventually(lambda: session.pool()["ready"])
        save_by_rename(greeting, "edited\n")
        session.wait_for("Waiting for a change")
        assert session.pool()["ready"] == 1, "the new version is warm by the time that it serves"
        edited = session.claim()
        assert edited[:2] == [before, "edited"] and edited[2] != after

        save_by_rename(team.file, FILE.replace('"128MiB"', "128MiB"))
        assert 'write it in quotes: "128MiB"' in session.wait_for("Waiting for a change")
        assert session.claim() == edited

        greeting.write_text("mended\n")
        save_by_rename(team.file, FILE)
        eventually(lambda: session.claim()[:2] == [before, "mended"])
    assert read(team, "spares", "/src/greeting") == ["hello"], "production never changed"


def test_includes_and_datasets_are_watched_and_a_stale_build_is_cancelled(team):
    part, rows = team.file.with_name("part.aenv.kdl"), team.file.with_name("rows.csv")
    text = f'each "row" csv="rows.csv" {{ template "app" {{ {SMALL}; env WORD="{{{{row.word}}}}"; run "true"; }} }}'
    team.file.write_text('include "part.aenv.kdl"')
    part.write_text(text.replace('"true"', '"echo building; sleep 600"'))
    rows.write_text("word\nfirst\n")
    with dev(team, "--run", "app", "--", "sh", "-c", "echo it says $WORD") as session:
        session.wait_for("| building")
        part.write_text(text)
        assert "Cancelled" in session.wait_for("it says first")
        rows.write_text("word\nsecond\n")
        session.wait_for("it says second")
