"""What a project's limit counts, what keeps a volume, and whose spares give way on a full host."""

import json

import pytest
from authoring import SMALL
from harness import PYTHON, eventually
from test_admission import host_mib

APP = f'template "app" {{ {SMALL}; }}\n'


def limited(team, sandboxes):
    return f'project "{team.json("status")["project"]}" {{ limit sandboxes={sandboxes}; }}\n{APP}'


def ready(team):
    status = team.json("status")
    return sum(row["ready"] for row in status["pools"] + status["spares"])


@pytest.mark.quick
def test_the_limit_counts_a_pools_spares_and_they_give_way_to_callers(team):
    team.apply(limited(team, 2) + 'snapshot "other" from="app" { run "true"; }\npool "many" from="other" warm=20')
    assert ready(team) == 2 and "is 2" in eventually(lambda: team.json("status")["pools"][0]["error"])
    first, _ = team.fork("app", 2)
    assert ready(team) == 0
    assert team.api("POST", "/sandboxes", json={"templateID": "many"}).status_code == 429
    team.cli("rm", first)
    eventually(lambda: ready(team) == 1)


def test_a_plan_shows_a_change_of_the_limit(team):
    team.apply(limited(team, 4))
    team.file.write_text(limited(team, 1))
    (change,) = [change for change in team.json("plan", team.file) if change["action"] != "keep"]
    assert (change["kind"], change["reason"]) == ("project", "at most 1 sandboxes, and no longer 4")
    assert "1 updated" in team.cli("apply", team.file).stderr
    assert "No changes" in team.cli("plan", team.file).stdout


def test_the_limit_counts_what_warm_starts_and_builds(team):
    team.apply(limited(team, 2))
    warmed = team.cli("warm", "app", "--count", 30, "--json", check=False)
    (row,) = json.loads(warmed.stdout)
    assert warmed.returncode == 1 and "is 2" in row["error"] and row["ready"] == ready(team) == 2
    team.fork("app", 2)
    refusal = team.apply(limited(team, 2) + f'template "third" {{ {SMALL}; }}', check=False)
    assert refusal.returncode == 1 and "concurrent" in refusal.stderr


def test_the_limit_counts_the_children_of_all_jobs_together(team):
    step = "touch /data/$AENV_SANDBOX_ID; sleep 1; ls /data | wc -l > /count; rm /data/$AENV_SANDBOX_ID"
    job = f'from="app" count=3 {{ mount "data" "/data"; run "{step}"; score "cat /count"; }}\n'
    team.apply(limited(team, 2) + f'volume "data"\nfork "a" {job}fork "b" {job}')
    alive = [result["score"] for name in "ab" for result in team.json("results", name)]
    assert len(alive) == 6 and max(alive) <= 2


def test_a_volume_that_a_spare_or_a_job_mounts_cannot_be_deleted(team):
    volume = team.api("POST", "/volumes", json={"name": "data"}).raise_for_status().json()

    def delete():
        return team.api("DELETE", "/volumes/data").status_code

    def content(method, path):
        headers = {"Authorization": f"Bearer {volume['token']}"}
        return team.api(method, f"/volumecontent/{volume['volumeID']}/file", params={"path": path}, headers=headers)

    team.apply(APP + 'pool "spares" from="app" warm=1 { mount "data" "/data"; }')
    assert delete() == 409
    team.apply(APP, "--prune")

    step = "touch /data/began; until ls /data | grep -q go; do sleep 0.1; done"
    team.file.write_text(APP + f'fork "job" from="app" count=1 {{ mount "data" "/data"; run "{step}"; }}')
    with team.popen("apply", team.file) as applying:
        try:
            eventually(lambda: content("GET", "/began").is_success)
            assert delete() == 409
            content("PUT", "/go").raise_for_status()
            assert applying.wait(180) == 0
        finally:
            applying.kill()
    assert delete() == 204


@pytest.mark.alone
def test_a_start_that_cannot_fit_ends_no_spare_of_another_project(new_server):
    total, margin = host_mib("MemTotal"), host_mib("MemTotal") // 16
    # On a nearly empty host the node could tell by itself that no eviction helps.
    _in_use = b"x" * (margin << 20)
    # Room for small sandboxes, and half of what one needs that declares the whole host.
    server = new_server(reserve_memory=f"{host_mib('MemAvailable') - margin}MiB")
    victim, greedy = server.project("victim"), server.project("greedy")
    victim.apply(APP + 'pool "spares" from="app" warm=2')
    greedy.apply(f'template "app" {{ {PYTHON}; memory "128MiB"; }}')

    def guests():
        return {line for line in server.leftovers() if line.startswith("guest ")}

    before = guests()
    answer = greedy.api("POST", "/sandboxes", json={"templateID": "app", "memoryMB": total - 300})
    assert answer.status_code == 429 and "are available" in answer.text, answer.text
    assert ready(victim) == 2 and guests() == before
