"""What a build starts: an image's own command, several commands, and a group's services in their order."""

import json
import os
import sqlite3
from contextlib import closing

import pytest
from authoring import plan, read, stamp
from image_tools import BUSYBOX, member, start, tar

SMALL = 'cpus 1; memory "128MiB"'


@pytest.fixture(scope="session")
def bare(layout, registry):
    """A web server and a page, with no shell and no accounts. It serves its working directory."""
    files = [member("bin/busybox", BUSYBOX.read_bytes(), mode=0o755), member("site/index.html", b"$HOME; *")]
    layout.add("scratch", "bare", tar(files))
    entrypoint = [f"--config.entrypoint={word}" for word in ("busybox", "httpd", "-f")]
    layout.configure("bare", *entrypoint, "--config.cmd=-p", "--config.cmd=8080", "--config.workingdir=/site")
    layout.configure("bare", "--config.user=4321", "--config.env=PATH=/bin")
    return layout.push("bare", registry) + ":latest"


@pytest.fixture
def team(team, registry):
    """A project that may pull from the tests' registry."""
    key = {"AENV_API_KEY": team.admin_key}
    team.cli("project", "grant", "--project", team.project_name, "--host-port", registry.split(":")[1], env=key)
    return team


def page(server, source):
    (child,) = server.json("fork", source, "--rm", "--", "busybox", "wget", "-qO-", "http://127.0.0.1:8080")
    return child["stdout"]


@pytest.mark.quick
def test_an_image_with_no_shell_runs_its_own_command(team, bare, busybox):
    team.apply(f"""
        template "files" {{ from image="{bare}"; {SMALL}; }}
        template "web" {{ from template="files"; start image=#true; ready http="/" port=8080; }}
        template "heir" {{ from template="web"; workdir "/bin"; }}
    """)
    assert page(team, "web") == page(team, "heir") == "$HOME; *"
    failed = team.apply(f'template "none" {{ from image="{busybox}"; start image=#true; }}', check=False)
    assert failed.returncode == 1 and "no ENTRYPOINT or CMD" in failed.stderr, failed.stderr


def test_several_starts_all_run_and_any_of_them_fails_the_build(team, busybox):
    text = f"""
        template "two" {{
            from image="{busybox}"; {SMALL}
            start "echo first is up; exec httpd -f -p 81"
            start "echo second is up; exec httpd -f -p 82"
            ready port=81; ready port=82
        }}
    """
    team.apply(text)
    logs = team.cli("logs", start(team, "two")).stdout
    assert "first is up" in logs and "second is up" in logs
    failed = team.apply(text.replace("exec httpd -f -p 82", "echo $((6 * 7)); exit 3"), "--quiet", check=False)
    assert failed.returncode == 1 and "exit code 3" in failed.stderr and "42" in failed.stderr, failed.stderr


def test_an_image_that_was_imported_without_its_command_is_read_again(new_server, bare):
    server = new_server()
    files = f'template "files" {{ from image="{bare}"; {SMALL}; write "/site/more" "text"; }}\n'
    server.apply(files)
    server.shutdown()
    with closing(sqlite3.connect(server.home / "catalog.db")) as catalog, catalog:
        forget = "UPDATE graph_records SET value = json_remove(value, ?1) WHERE json_type(value, ?1) IS NOT NULL"
        assert [catalog.execute(forget, [path]).rowcount for path in ("$.process", "$.service.image")] == [1, 1]
    server.start()
    server.apply(files + 'template "web" { from template="files"; start image=#true; ready port=8080; }')
    assert page(server, "web") == "$HOME; *"


@pytest.mark.quick
def test_services_start_in_order_and_a_change_reruns_only_that_services_steps(team, bare, busybox):
    text = f"""
        template "app" {{ from image="{busybox}"; {SMALL}; env FROM="template"; }}
        group "shop" {{
            service "web" from="{bare}" {{ {SMALL}; alias "site.internal"; start image=#true; ready port=8080; }}
            service "slow" from="app" {{
                run "echo one > /tmp/index.html"
                start "sleep 1; exec httpd -f -p 81 -h /tmp"
                ready http="/" port=81
            }}
            service "main" from="app" {{
                after "web" "slow"
                {stamp("stamp")}
                start "echo $FROM $(wget -qO- http://slow:81) \\"$(wget -qO- http://site.internal:8080)\\" > /seen"
                ready run="test -s /seen"
            }}
        }}
    """
    team.apply(text)
    first, seen = read(team, "shop", "/stamp", "/seen")
    assert seen == "template one $HOME; *"

    changed = text.replace("echo one", "echo two")
    assert plan(team, changed)["shop"][1].startswith('service "slow": step 1 changed')
    team.cli("gc", env={"AENV_API_KEY": team.admin_key})
    team.apply(changed)
    assert read(team, "shop", "/stamp", "/seen") == [first, "template two $HOME; *"]

    failed = team.apply(changed.replace("sleep 1;", "echo $((6 * 7)); exit 3;"), "--quiet", "--json", check=False)
    assert failed.returncode == 1 and 'service "slow"' in failed.stderr and "42" in failed.stderr, failed.stderr
    assert [row["exit_code"] for row in json.loads(failed.stdout) if row["name"] == "shop"] == [3]


def test_what_a_group_cannot_honour_of_a_services_template_is_refused(team, busybox):
    def apply(settings, of_group=""):
        return team.apply(
            f"""
            template "side" {{ from image="{busybox}"; {SMALL}; {settings}; }}
            group "g" {{ service "main" from="{busybox}" {{ {SMALL}; }}; service "side" from="side"; {of_group} }}
            """,
            check=False,
        )

    closed = 'network { deny "0.0.0.0/0"; }'
    assert "give the group a `network`" in apply(closed).stderr
    assert apply(closed, closed).returncode == 0
    assert "has an `on-fork`" in apply(closed + '; on-fork "true"', closed).stderr


def test_a_shared_volume_begins_with_the_images_files_and_a_one_shot_service_ends_first(team, layout, registry):
    with layout.edit("busybox", "seeded") as root:
        (root / "data").mkdir(mode=0o750)
        (root / "data/seed").write_text("seed\n")
        os.chown(root / "data", 1234, 1235)
        os.chown(root / "data/seed", 77, 78)
        (root / "scratch").mkdir()
        (root / "scratch/hidden").touch()
    image = layout.push("seeded", registry)
    common = {"image": image, "mem_limit": "128m", "volumes": ["data:/data"]}
    services = {
        "setup": common | {"user": "alice", "command": ["sh", "-c", "sleep 1; echo done > /data/setup"]},
        "main": common
        | {
            "command": ["sh", "-c", "cat /data/seed /data/setup > /scratch/seen; exec sleep 1000"],
            "tmpfs": ["/scratch"],
            "depends_on": {"setup": {"condition": "service_completed_successfully"}},
            "healthcheck": {"test": ["CMD", "test", "-s", "/scratch/seen"], "interval": "200ms", "retries": 50},
        },
    }
    team.file.with_name("compose.yaml").write_text(json.dumps({"services": services, "volumes": {"data": {}}}))
    team.apply('group "task" compose="compose.yaml"')
    seen = team.sh(start(team, "task"), "cat /scratch/*; stat -c '%u:%g %a' /data /data/seed")
    assert seen.splitlines() == ["seed", "done", "1234:1235 750", "77:78 644"]
