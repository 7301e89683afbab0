"""Which starts a host admits, in what order, and what it says to the rest."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from authoring import SMALL
from harness import PYTHON, eventually

APP = f'template "app" {{ {SMALL}; }}\n'


def host_mib(figure):
    return int(re.findall(rf"{figure}: +(\d+)", Path("/proc/meminfo").read_text())[0]) >> 10


def waiting(server):
    text = server.api("GET", "/metrics", headers={"X-API-Key": server.admin_key}).raise_for_status().text
    return int(re.findall(r"^aenv_waiting_starts (\d+)", text, re.MULTILINE)[0])


def create(server):
    return server.api("POST", "/sandboxes", json={"templateID": "app"})


def idle_template(memory):
    return f'template "roomy" {{ {PYTHON}; memory "{memory}"; start "exec sleep infinity"; }}'


def test_a_wide_fork_of_a_template_that_declares_the_whole_host_is_admitted(team):
    team.apply(idle_template(f"{host_mib('MemTotal')}MiB"))
    assert [child["stdout"] for child in team.json("fork", "roomy", "--count", 32, "--", "echo")] == ["\n"] * 32


@pytest.mark.slow
@pytest.mark.alone
def test_a_thousand_children_that_use_little_are_admitted(new_server):
    server = new_server()
    server.apply(idle_template("2GiB"))
    children = server.fork("roomy", 1000)
    assert len(children) == server.json("status")["running"] == 1000
    assert server.sh(children[0], "echo first") == "first" and server.sh(children[-1], "echo last") == "last"


@pytest.mark.alone
def test_a_wide_fork_of_heavy_children_stops_at_the_reserve_and_says_why(new_server):
    # No backend can share /dev/shm between children. All of them would fit the host, so a fault here harms nothing.
    each, count, room = 200, 20, 1600
    if host_mib("MemAvailable") < 2 * each * count:
        pytest.skip("this host has too little memory to spare")
    server = new_server(reserve_memory=f"{host_mib('MemAvailable') - room}MiB")
    server.apply(f"""
        template "empty" {{ {PYTHON}; memory "512MiB"; }}
        snapshot "heavy" from="empty" {{ run "head -c {each}M /dev/urandom >/dev/shm/data"; }}
    """)
    children = json.loads(server.cli("fork", "heavy", "--count", count, "--json", check=False).stdout)
    admitted, errors = [it["id"] for it in children if it["id"]], [it["error"] for it in children if not it["id"]]
    print(f"{len(admitted)} were admitted, and then: {errors[:1]}")
    assert 0 < len(admitted) <= room // each
    assert all("MiB of memory are available" in error and "Delete or pause" in error for error in errors)
    assert all(server.sh(child, "stat -c %s /dev/shm/data") == str(each << 20) for child in admitted)
    server.cli("rm", *admitted)
    server.fork("heavy")


def test_on_a_full_host_projects_take_turns(new_server):
    server = new_server(max_sandboxes=1)
    other = server.project("other")
    for project in (server, other):
        project.apply(APP)
    (running,) = server.fork("app")

    with ThreadPoolExecutor() as callers:
        line = []
        for project in (server, server, other):
            line.append((project, callers.submit(create, project)))
            eventually(lambda: waiting(server) == len(line))
        owner = server
        for project, caller in (line[0], line[2], line[1]):
            owner.cli("rm", running)
            owner, running = project, caller.result().raise_for_status().json()["sandboxID"]


def test_on_a_full_host_spares_give_way_then_callers_wait_in_order_then_get_429(new_server):
    server = new_server(max_sandboxes=3)
    server.apply(APP + 'snapshot "other" from="app"\npool "spares" from="other" warm=2')
    eventually(lambda: server.json("status")["pools"][0]["ready"] == 2)
    running = server.fork("app", 3)
    assert "the host is full" in eventually(lambda: server.json("status")["pools"][0]["error"])

    with ThreadPoolExecutor() as callers:
        line = []
        for place in (1, 2, 3):
            line.append(callers.submit(create, server))
            eventually(lambda place=place: waiting(server) == place)
        for caller in line[:2]:
            server.cli("rm", running.pop())
            assert caller.result().status_code == 201
        refusal = line[2].result()
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1") and "max-sandboxes" in refusal.text

    server.cli("rm", "--all")
    children = json.loads(server.cli("fork", "app", "--count", 4, "--json", check=False).stdout)
    assert sorted("the host is full" in child.get("error", "") for child in children) == [False] * 3 + [True]
    server.cli("rm", "--all")
    eventually(lambda: server.json("status")["pools"][0]["ready"] == 2, 120)


@pytest.mark.quick
def test_memory_and_disk_are_counted_before_a_start(new_server):
    def refusal(setting):
        return new_server(**{setting: "60TiB"}).apply(APP, check=False).stderr

    with ThreadPoolExecutor() as both:
        memory, disk = both.map(refusal, ["reserve_memory", "reserve_disk"])
    assert "reserve-memory" in memory and "reserve-disk" in disk
    assert all("Waiting will not help" in " ".join(text.replace("│", "").split()) for text in (memory, disk))


@pytest.mark.quick
def test_a_sandbox_larger_than_the_host_is_refused_at_once(example):
    refusal = example.api("POST", "/sandboxes", json={"templateID": "py", "memoryMB": 1 << 23})
    assert refusal.status_code == 400 and "this host has" in refusal.text
