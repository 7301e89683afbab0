"""Every route and every statement, with the key of a project that means no good to its neighbour or to the host."""

import hashlib
import json
import re
from dataclasses import dataclass
from urllib.parse import quote

import pytest
from authoring import SMALL
from guests import client
from harness import PYTHON, ROOT, Server, eventually

SECRET = "the-neighbours-secret"
BLOB = hashlib.sha256(SECRET.encode()).hexdigest()
NEIGHBOURS_FILE = f"""
    volume "ledger"
    template "theirs" {{ {SMALL}; write "/secret" "{SECRET}"; }}
    pool "their-pool" from="theirs" warm=1
    fork "their-job" from="theirs" count=1 {{ score "echo 1"; collect "/secret"; }}
"""


@dataclass
class World:
    admin: Server
    neighbour: Server
    things: dict[str, str]
    """What the neighbour has, by the name that routes give it."""
    processes: list[str]
    """Those of its sandbox and its spare, as paths in /proc."""

    def view(self) -> object:
        """All that can be seen of the neighbour's project."""
        paths = ["/aenv/v1/sandboxes", "/v2/sandboxes", "/aenv/v1/names", "/volumes", "/aenv/v1/status"]
        paths += ["/aenv/v1/results/their-job", "/aenv/v1/project", "/templates/built/builds"]
        answers = [self.neighbour.api("GET", path).text for path in paths]
        alive = self.admin.host(f"ls {' '.join(self.processes)} 2>&1 || :")
        return answers, alive, self.admin.api("GET", "/aenv/v1/keys").text


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenancy")
    admin = Server(docker_config=folder / "none.json", buildkit_host=f"unix://{folder}/none.sock")
    try:
        neighbour = admin.start().project("prod")
        neighbour.apply(NEIGHBOURS_FILE)

        def make(path, **body):
            return neighbour.api("POST", path, json=body).raise_for_status().json()

        private = {"allowPublicTraffic": False}
        sandbox = make("/sandboxes", templateID="theirs", timeout=3600, network=private, metadata={"a": SECRET})
        make(f"/sandboxes/{sandbox['sandboxID']}/snapshots", name="their-snapshot")
        build = make("/v3/templates", name="built")
        neighbour.api("PUT", f"/aenv/v1/blobs/{BLOB}", content=SECRET).raise_for_status()
        neighbour.api("PUT", "/aenv/v1/project/logins/registry.test", json={"username": SECRET, "password": SECRET})
        eventually(lambda: neighbour.json("status")["pools"][0]["ready"] == 1)
        things = {"sandbox": sandbox["sandboxID"], "template": build["templateID"], "build": build["buildID"]}
        things["token"] = sandbox["envdAccessToken"]
        things |= {"volume": make("/volumes", name="their-volume")["volumeID"], "file": str(neighbour.file)}
        processes = [line.split()[1] for line in admin.leftovers() if line.startswith("guest ")]
        assert len(processes) >= 2
        yield World(admin, neighbour, things, processes)
    finally:
        admin.close()


def request(*nodes, project=None, **fields):
    """What the command line sends for a file, written by hand."""
    place = [0, 0, 0, 1, None]
    spec = {"version": 1, "file": "<file>", "files": ["<file>"], "nodes": [node | {"place": place} for node in nodes]}
    spec |= {"project": {"name": project, "place": place}} if project else {}
    return {"spec": spec, **fields}


def template(source, **fields):
    return {"name": "probe", "body": {"template": {"source": source, "source_place": [0, 0, 0, 1, None], **fields}}}


ADMINISTRATORS, NOT_FOUND, NEEDS_TOKEN = {403}, {404}, {401}
OWN = {200, 201, 202, 204}
"""It acts on the caller's own project."""
SANDBOX, NATIVE = "/sandboxes/{sandboxID}", "/aenv/v1/sandboxes/{id}"
TAGS = {"target": "theirs", "name": "theirs", "tags": ["stolen"]}
TAKE_OVER = request(options={"prune": True, "adopt": True, "delete_volumes": True})
# What a stranger gets for each route, the body to send, and what the path's last parameter is if not the usual.
ROUTES = {
    "GET /health": (OWN,),
    "GET /openapi.json": (OWN,),
    "GET /metrics": (ADMINISTRATORS,),
    "GET /aenv/v1/keys": (ADMINISTRATORS,),
    "POST /aenv/v1/keys": (ADMINISTRATORS, {"project": "prod"}),
    "DELETE /aenv/v1/keys/{id}": (ADMINISTRATORS,),
    "POST /aenv/v1/keys/{id}/rotate": (ADMINISTRATORS, None, "admin"),
    "POST /aenv/v1/gc": (ADMINISTRATORS,),
    "POST /aenv/v1/verify": (ADMINISTRATORS,),
    "POST /aenv/v1/shutdown": (ADMINISTRATORS,),
    "GET /aenv/v1/nodes": (ADMINISTRATORS,),
    "POST /aenv/v1/nodes/{name}/drain": (ADMINISTRATORS,),
    "DELETE /aenv/v1/nodes/{name}/drain": (ADMINISTRATORS,),
    "POST /aenv/v1/project/grant": (ADMINISTRATORS, {"dockerfiles": True}),
    "POST /aenv/v1/project/revoke": (ADMINISTRATORS, {"dockerfiles": True}),
    "GET /aenv/v1/project": (OWN,),
    "PUT /aenv/v1/project/logins/{registry}": (OWN | {400}, {"username": "a", "password": "b"}),
    "DELETE /aenv/v1/project/logins/{registry}": (OWN | {400, 404},),
    "GET /aenv/v1/status": (OWN,),
    "GET /aenv/v1/names": (OWN,),
    "GET /aenv/v1/catalog": (OWN,),
    "GET /aenv/v1/catalog/{name}": (NOT_FOUND,),
    "GET /aenv/v1/overview": (OWN,),
    "GET /aenv/v1/series": (OWN,),
    "GET /aenv/v1/usage": (OWN,),
    "GET /aenv/v1/changes": (OWN,),
    "GET /aenv/v1/images": (OWN,),
    "POST /aenv/v1/images": ({400}, {"image": "oci:theirs"}),
    "GET /aenv/v1/latencies": (OWN,),
    "GET /aenv/v1/sandboxes": (OWN,),
    "POST /aenv/v1/warm": (OWN, {"names": ["theirs", "prod/theirs"], "count": 1}),
    "POST /aenv/v1/fork": (NOT_FOUND, {"source": "<sandbox>"}),
    f"GET {NATIVE}": (NOT_FOUND,),
    f"GET {NATIVE}/events": (NOT_FOUND,),
    f"GET {NATIVE}/logs": (NOT_FOUND,),
    # Its owner would need an upgrade and a listener, as in test_forward.py.
    f"GET {NATIVE}/tunnel": ({404},),
    f"POST {NATIVE}/connect": (NOT_FOUND,),
    f"POST {NATIVE}/rollback": (NOT_FOUND, {"snapshot": "their-snapshot"}),
    "POST /aenv/v1/published/{name}": (NOT_FOUND, None, "theirs"),
    "DELETE /aenv/v1/published/{name}": ({400}, None, "theirs"),
    "POST /aenv/v1/plan": (OWN, TAKE_OVER),
    "POST /aenv/v1/blobs/missing": (OWN, {"digests": [BLOB]}),
    "PUT /aenv/v1/blobs/{digest}": ({400},),
    "GET /aenv/v1/results/{name}": (NOT_FOUND, None, "their-job"),
    "GET /aenv/v1/jobs/{pattern}": (NOT_FOUND, None, "their-*"),
    "GET /aenv/v1/results/{name}/files": (NOT_FOUND, None, "their-job"),
    "GET /aenv/v1/results/{name}/rounds": (NOT_FOUND, None, "their-job"),
    "GET /aenv/v1/results/{name}/children": (NOT_FOUND, None, "their-job"),
    "GET /aenv/v1/results/{name}/children/{index}": (NOT_FOUND, None, "their-job"),
    "GET /aenv/v1/results/{name}/children/{index}/file": (NOT_FOUND, None, "their-job"),
    "PUT /aenv/v1/uploads": (NEEDS_TOKEN,),
    "GET /sandboxes": (OWN,),
    "GET /v2/sandboxes": (OWN,),
    "POST /sandboxes": (NOT_FOUND, {"templateID": "prod/their-snapshot"}),
    "POST /v2/sandboxes": (NOT_FOUND, {"templateID": "their-pool"}),
    f"GET {SANDBOX}": (NOT_FOUND,),
    f"GET {SANDBOX}/metrics": (NOT_FOUND,),
    f"POST {SANDBOX}/fork": (NOT_FOUND,),
    f"POST {SANDBOX}/snapshots": (NOT_FOUND,),
    f"POST {SANDBOX}/timeout": (NOT_FOUND, {"timeout": 999}),
    f"PUT {SANDBOX}/network": (NOT_FOUND, {"denyOut": ["0.0.0.0/0"]}),
    f"PUT {SANDBOX}/paused-retention": (NOT_FOUND, {"pausedRetentionSeconds": 999}),
    f"POST {SANDBOX}/pause": (NOT_FOUND,),
    f"POST {SANDBOX}/resume": (NOT_FOUND,),
    f"POST {SANDBOX}/connect": (NOT_FOUND,),
    f"POST /v2{SANDBOX}/connect": (NOT_FOUND,),
    "GET /snapshots": (OWN,),
    "GET /volumes": (OWN,),
    "POST /volumes": (OWN | {409}, {"name": "ledger"}),
    "GET /volumes/{volumeID}": (NOT_FOUND,),
    **{f"{method} /volumecontent/{{volumeID}}/file": (NEEDS_TOKEN,) for method in ("GET", "PUT")},
    **{f"{method} /volumecontent/{{volumeID}}/dir": (NEEDS_TOKEN,) for method in ("GET", "POST")},
    **{f"{method} /volumecontent/{{volumeID}}/path": (NEEDS_TOKEN,) for method in ("GET", "PATCH", "DELETE")},
    "GET /teams": (OWN,),
    "GET /templates": (OWN,),
    "GET /v2/templates": (OWN,),
    "PATCH /v2/templates/{template}": (NOT_FOUND, {"public": False}),
    "POST /v3/templates": (OWN | {409}, {"name": "built"}),
    "GET /v2/templates/{template}": (NOT_FOUND,),
    "GET /templates/aliases/{name}": (NOT_FOUND, None, "prod/theirs"),
    "GET /templates/{template}/builds": (NOT_FOUND,),
    "GET /templates/{template}/builds/{build}/status": (NOT_FOUND,),
    "GET /templates/{template}/files/{hash}": (NOT_FOUND,),
    "GET /templates/{template}/tags": (NOT_FOUND,),
    "POST /v2/templates/{template}/builds/{build}": (NOT_FOUND, {"fromTemplate": "theirs"}),
    "POST /templates/tags": (NOT_FOUND, TAGS),
    # Last, those that end what the others need.
    "DELETE /templates/tags": (NOT_FOUND, TAGS),
    "DELETE /templates/{template}": (NOT_FOUND,),
    "DELETE /volumes/{volumeID}": (NOT_FOUND,),
    f"DELETE {SANDBOX}": (NOT_FOUND,),
    "POST /aenv/v1/sandboxes/delete": (OWN, {"all": True}),
    "POST /aenv/v1/apply": (OWN, TAKE_OVER),
    "POST /aenv/v1/destroy": (OWN, {"file": "<file>", "delete_volumes": True}),
}


def call(world, caller, route, *, headers=None, params=None, **more):
    """Aims a route at the neighbour's things."""
    things, (method, path), (_, body, last, *_) = world.things, route.split(), (*ROUTES[route], None, None)
    usual = {"sandboxID": things["sandbox"], "id": things["sandbox"], "volumeID": things["volume"], "name": "theirs"}
    usual |= things | {"digest": BLOB, "hash": BLOB, "registry": "registry.test"}
    queries = {"usage": {"ids": things["sandbox"]}, "changes": {"seconds": 0}, "file": {"path": "secret"}}
    params = queries.get(path.rpartition("/")[2], {}) | (params or {}) if path.startswith("/aenv/") else params
    path = path.replace("{index}", "0")
    path = re.sub(r"\{(\w+)\}", lambda match: quote(last or usual[match[1]], safe=""), path)
    text = re.sub(r"<(\w+)>", lambda match: things[match[1]], json.dumps((body or {}) | more))
    return caller.api(method, path, content=text, headers=headers, params=params)


@pytest.mark.quick
def test_the_walk_knows_every_route(world):
    paths = world.admin.api("GET", "/openapi.json").json()["paths"]
    assert {f"{method.upper()} {path}" for path, item in paths.items() for method in item} == set(ROUTES)


@pytest.mark.quick
@pytest.mark.parametrize("project", ["prod.dev", "prod.dev.dev", "stranger"])
def test_no_route_reads_or_changes_another_projects_things(world, project):
    intruder = world.admin.project(project)
    before, wrong = world.view(), []
    # A project's .dev is meant to see whose logins it pulls with.
    shared = {"GET /aenv/v1/project"} if project.startswith("prod.") else set()
    for route, (expected, *_) in ROUTES.items():
        named = call(world, intruder, route, headers={"Aenv-Project": "prod"})
        if named.status_code != 403 and expected is not NEEDS_TOKEN and route != "GET /health":
            wrong.append((route, "in prod", named.status_code))
        plain = call(world, intruder, route)
        if plain.status_code not in expected:
            wrong.append((route, plain.status_code, plain.text))
        answers = [named, plain, call(world, intruder, route, params={"project": "prod"})]
        answers.append(call(world, intruder, route, project="prod"))
        if route in ("POST /aenv/v1/plan", "POST /aenv/v1/apply"):
            answers.append(call(world, intruder, route, **request(project="prod")))
            assert answers[-1].status_code == 403
        if route not in shared and any(
            SECRET in answer.text or world.things["token"] in answer.text for answer in answers
        ):
            wrong.append((route, "tells a secret"))
    for port, path in [(49983, "/files?path=/secret"), (49983, "/envs"), (49999, "/"), (80, "/")]:
        answer = intruder.api("GET", f"/proxy/{world.things['sandbox']}/{port}{path}")
        if answer.status_code not in (401, 403):
            wrong.append((port, path, answer.status_code))
    assert wrong == []
    assert call(world, intruder, "POST /aenv/v1/blobs/missing").json()["digests"] == [BLOB]
    assert world.view() == before


def test_what_the_dashboard_asks_for_tells_nothing_of_another_project(world):
    intruder, sandbox = world.admin.project("onlooker"), world.things["sandbox"]
    paths = ["overview", "series", "catalog", "catalog?search=their", "sandboxes?state=deleted", f"usage?ids={sandbox}"]
    for caller, is_told in [(world.neighbour, True), (intruder, False)]:
        answers = "".join(caller.api("GET", f"/aenv/v1/{path}").raise_for_status().text for path in paths)
        assert [word in answers for word in ("prod", "their-pool", sandbox)] == [is_told] * 3

    def follow(caller):
        params = {"sandbox": sandbox, "seconds": 5}
        with client.stream(
            "GET", f"{caller.url}/aenv/v1/changes", params=params, headers={"X-API-Key": caller.key}
        ) as answer:
            lines = answer.iter_lines()
            next(lines)
            world.neighbour.sh(sandbox, "true")
            return "".join(lines)

    assert "commands" in follow(world.neighbour) and "changed" not in follow(intruder)


def test_a_request_cannot_borrow_another_projects_things_for_its_own_sandbox(world):
    intruder = world.admin.project("borrower")
    intruder.apply(f'template "own" {{ {SMALL}; }}')
    (own,) = intruder.fork("own")
    mounts = [{"name": world.things["volume"], "path": "/loot"}]
    assert intruder.api("POST", "/sandboxes", json={"templateID": "own", "volumeMounts": mounts}).status_code == 400
    for snapshot in ("their-snapshot", "prod/their-snapshot", world.things["template"]):
        answer = intruder.api("POST", f"/aenv/v1/sandboxes/{own}/rollback", json={"snapshot": snapshot})
        assert answer.status_code == 404
    assert intruder.api("POST", f"/sandboxes/{own}/snapshots", json={"name": "prod/planted"}).status_code == 400
    intruder.cli("rm", own)


def everything(host_file, port):
    """Each statement, with the neighbour's names and with the host's paths where it takes any."""
    return f"""
        project "author" {{ limit sandboxes=4 builds=2; }}
        var "path" default="{host_file}"
        include "more.aenv.kdl"
        each "name" {{ values "ledger"; volume "{{{{name}}}}"; }}
        template "theirs" {{
            {PYTHON}
            cpus 1; memory "128MiB"; disk "1GiB"; isolation "container"; nesting #false
            build-network {{ deny "0.0.0.0/0"; }}
            network {{ allow "0.0.0.0/0" "*.test"; }}
            secret "OWN"
            env TARGET="{{{{path}}}}"
            user "root"
            workdir "{host_file.parent}"
            copy "./links" "/links" {{ exclude "*.log"; }}
            write "{host_file}.written" "inside"
            run "cat $TARGET /links/host /secret > /seen 2>/dev/null; touch $TARGET.run"
            start "touch $TARGET.start; exec python3 -m http.server {port}"
            ready http="http://127.0.0.1:{port}/"
            timeout "10m"
            label a="{SECRET[:4]}"
            mount "ledger" "/data"
            on-fork "touch $TARGET.fork"
        }}
        group "their-group" {{
            service "main" from="theirs" {{ after "side"; }}
            service "side" {{
                {SMALL}
                alias "localhost.test"
                copy "./links" "/links"
                start "touch {host_file}.side; exec python3 -m http.server {port}"
                ready port={port}
            }}
        }}
        snapshot "their-snapshot" from="their-group"
        pool "their-pool" from="theirs" warm=0
        fork "their-job" from="their-snapshot" count=1 {{
            score "cat /seen $TARGET /data/* 2>/dev/null | wc -c"
            collect "/links" "/seen" "/../../..{host_file}"
        }}
        fork "their-graded" from="theirs" count=1 {{
            upstream "host" url="http://127.0.0.1:{port}" {{ header x-key="" secret="OWN"; }}
            env ASK="import sys, urllib.request as r; r.urlopen(sys.argv[1])"
            run "python3 -c \\"$ASK\\" $AENV_UPSTREAM_HOST/health 2>/said || :"
            grade from="theirs" {{ take "/links" "/said"; score "grep -c 'Error 502' /said"; }}
        }}
    """


FROM_THE_NEIGHBOUR = [
    'template "a" { from template="theirs"; }',
    'template "a" { from template="prod/theirs"; }',
    'group "a" { service "main" from="theirs"; }',
    'group "a" { service "main" from="prod/theirs"; }',
    'snapshot "a" from="their-snapshot"',
    'pool "a" from="their-pool" warm=1',
    'fork "a" from="base" count=1 { grade from="theirs" { take "/a"; score "echo 1"; } }',
    'fork "a" from="their-job" pick="highest" count=1',
    f'template "a" {{ {SMALL}; mount "their-volume" "/loot"; }}',
    'project "prod" { limit sandboxes=1; }',
]
# Only declared: none of these is ever built.
WITHOUT_A_GRANT = [
    *(
        f'template "a" lazy=#true {{ {SMALL}; {block} {{ {rule}; }} }}'
        for block in ("network", "build-network")
        for rule in ("host-port 7101", 'allow "10.9.0.0/16"')
    ),
    'template "a" lazy=#true { from dockerfile="Dockerfile" { arg A="1"; } }',
    'group "a" lazy=#true { service "main" { from dockerfile="Dockerfile"; } }',
    *(
        f'group "a" lazy=#true {{ service "main" {{ {SMALL}; }}; {block} {{ host-port 7101; }} }}'
        for block in ("network", "build-network")
    ),
    *(
        f'template "b" lazy=#true {{ {SMALL}; }}\n{node} {{ network {{ host-port 7101; }} }}'
        for node in ('snapshot "a" from="b"', 'pool "a" from="b" warm=0', 'fork "a" from="b" count=1')
    ),
]


def defined(server):
    """A build that failed is listed too, with no id."""
    return [row for row in server.json("template", "ls") if row["id"] or row["status"] != "error"]


def test_the_walk_knows_every_statement(tmp_path):
    statements = set(re.findall(r'shape\(\s*"([a-z-]+)"', (ROOT / "dsl/src/grammar.rs").read_text()))
    text = "\n".join([everything(tmp_path, 1), *FROM_THE_NEIGHBOUR, *WITHOUT_A_GRANT])
    assert len(statements) > 30 and statements - set(re.findall(r"(?m)(?:^|[{;])\s*([a-z-]+) ", text)) == set()


def test_no_statement_reaches_the_neighbour_or_the_host(world, tmp_path):
    author, host_file = world.admin.project("author"), tmp_path / "host" / "file"
    before, folder = world.view(), author.file.parent
    (folder / "Dockerfile").write_text("FROM scratch\n")
    for text in FROM_THE_NEIGHBOUR:
        assert author.apply(text, check=False).returncode == 1, text
    for text in WITHOUT_A_GRANT:
        refusal = author.apply(text, check=False)
        assert refusal.returncode == 1 and "grant" in refusal.stderr, text
        assert "grant" in author.cli("plan", author.file, check=False).stderr, text
    assert defined(author) == []

    host_file.parent.mkdir()
    host_file.write_text(SECRET)
    (folder / "more.aenv.kdl").write_text('volume "their-volume"')
    (folder / "links").mkdir()
    (folder / "links/host").symlink_to(host_file)
    # The server has that port on the host, so `start` can have it only in a network of its own.
    author.apply(everything(host_file, world.admin.url.rpartition(":")[2]), env={"OWN": "value"})
    assert [result["score"] for result in author.json("results", "their-job")] == [0]
    assert [result["score"] for result in author.json("results", "their-graded")] == [1]
    assert SECRET not in author.api("GET", "/aenv/v1/results/their-job/files").raise_for_status().text
    assert list(host_file.parent.iterdir()) == [host_file]
    assert "only the administrator" in author.apply('project "author" { limit sandboxes=5; }', check=False).stderr
    assert world.view() == before


def test_a_path_in_a_request_is_never_the_servers_and_a_digest_never_another_projects(world, layout, tmp_path):
    intruder, archive = world.admin.project("paths"), tmp_path / "image.tar"
    layout.copy("busybox", f"oci-archive:{archive}")
    copy = {"action": {"copy": {"source": str(archive), "destination": "/loot"}}, "place": [0, 0, 0, 1, None]}
    run = {"action": {"run": {"command": "echo $AENV_HOME", "secrets": ["AENV_HOME"]}}, "place": [0, 0, 0, 1, None]}
    debian = {"debian": {"suite": "bookworm", "packages": ["python3"]}}
    theirs = {json.dumps(["file", str(archive)], separators=(",", ":")): BLOB}
    for body, cause in [
        (request(template({"oci_layout": {"directory": str(layout.path)}})), "no content for"),
        (request(template({"oci_archive": {"file": str(archive)}})), "no content for"),
        (request(template({"docker_archive": {"file": str(archive)}})), "no content for"),
        (request(template(debian, build={"steps": [copy]})), "no content for"),
        (request(template(debian, build={"steps": [run]})), "AENV_HOME"),
        (request(template({"oci_archive": {"file": str(archive)}}), contents=theirs), "not on the server"),
        (request(template({"image": {"reference": f"oci:{layout.path}"}})), "reference"),
    ]:
        answer = intruder.api("POST", "/aenv/v1/apply", json=body)
        assert cause in answer.text and str(world.admin.home) not in answer.text, answer.text
    assert defined(intruder) == []


def test_a_projects_endless_builds_do_not_hold_up_anothers(world):
    hog, other = world.admin.project("hog"), world.admin.project("patient")
    # More than the host runs at once.
    count = max(4, 2 * int(world.admin.host("nproc"))) + 1
    hog.file.write_text(
        "".join(f'template "t{n}" {{ {SMALL}; run "echo busy; sleep 9{n}99"; }}\n' for n in range(count))
    )
    with hog.popen("apply", hog.file) as hogging:
        try:
            eventually(lambda: int(world.admin.host("pgrep -xc sleep || :")) >= count - 1, 180)
            other.file.write_text(f'template "quick" {{ {SMALL}; }}')
            with other.popen("apply", other.file) as applying:
                try:
                    eventually(lambda: applying.poll() == 0, 90)
                finally:
                    applying.kill()
        finally:
            hogging.kill()


def test_a_signature_that_cannot_be_valid_is_compared_with_no_sandbox(world):
    def searches():
        found = re.findall(r'cache="signer",outcome="miss"} (\d+)', world.admin.api("GET", "/metrics").text)
        return int(found[0]) if found else 0

    well_formed, url = "v1_" + "A" * 43, f"{world.admin.url}/files?path=/secret&signature="
    for signature in ("x", "v1_x", well_formed + "A", f"{well_formed}&signature_expiration=1"):
        assert (client.get(url + signature).status_code, searches()) == (401, 0)
    assert (client.get(url + well_formed).status_code, searches()) == (401, 1)


def test_the_walks_requests_do_reach_those_things_for_their_owner(world):
    """It comes last, since it ends them."""
    missed = []
    for route, (expected, *_) in ROUTES.items():
        if expected is NOT_FOUND:
            answer = call(world, world.neighbour, route)
            if not answer.is_success and "object-store" not in answer.text:
                missed.append((route, answer.status_code, answer.text))
    assert missed == []
