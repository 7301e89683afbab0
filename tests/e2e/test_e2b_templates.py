"""Templates made by the SDK's builder."""

import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, TemplateException, wait_for_port
from harness import eventually
from sdk_support import declare, unique

pytestmark = pytest.mark.usefixtures("sdk")


def build(template, name, **options):
    """The build, and its log."""
    log = []
    return Template.build(template, name, on_build_logs=lambda entry: log.append(entry.message), **options), log


def read(template, path):
    with Sandbox.create(template) as sandbox:
        return sandbox.files.read(path)


@pytest.mark.quick
def test_every_instruction_and_a_start_command(tmp_path):
    for path in ["one.txt", "two.txt", "site/index.html"]:
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(path)
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_envs({"PATH": "/opt/bin:$PATH"})
        .set_workdir("/srv/app")
        .copy(["one.txt", "two.txt"], "texts/", mode=0o600)
        .copy("site", "/srv/app/site", user="root")
        .run_cmd("id -un > /srv/built-by", user="root")
        .set_user("app")
        .set_start_cmd("python3 -m http.server 8080 --directory site", wait_for_port(8080))
    )
    name = unique("full")
    build(template, name, cpu_count=1, memory_mb=256)
    with Sandbox.create(name) as sandbox:
        script = (
            "id -un; pwd; echo ${PATH%%/sbin*}; stat -c '%n %U %a' texts/*; cat ../built-by; curl -s localhost:8080"
        )
        assert sandbox.commands.run(script).stdout.splitlines() == [
            "app",
            "/srv/app",
            "/opt/bin:/usr/local",
            "texts/one.txt user 600",
            "texts/two.txt user 600",
            "root",
            "site/index.html",
        ]
        info = sandbox.get_info()
        assert (info.name, info.cpu_count, info.memory_mb) == (name, 1, 256)
    assert Template.get_info(name).default_build.memory_mb == 256
    assert name in [found for info in Template.list().next_items() for found in info.names]
    assert (Template.delete(name), Template.delete(name), Template.exists(name)) == (True, False, False)


def test_the_sdk_and_a_file_share_their_steps(server):
    name = unique("shared")
    step = f"cat /proc/sys/kernel/random/uuid > /tmp/drawn # {name}"
    declare(server, f'template "{name}" {{ from template="base"; run "{step}"; }}')
    template = Template().from_base_image().run_cmd(step)
    _, log = build(template, f"{name}-sdk")
    assert any(line.endswith("(cached)") for line in log), log
    assert read(f"{name}-sdk", "/tmp/drawn") == read(name, "/tmp/drawn")
    build(template, f"{name}-sdk", skip_cache=True)
    assert read(f"{name}-sdk", "/tmp/drawn") != read(name, "/tmp/drawn")
    with pytest.raises(BuildException, match="declared"):
        build(template, name)
    with pytest.raises(Exception, match="declared"):
        Template.remove_tags(name, "default")


@pytest.mark.quick
def test_tags_name_builds_and_a_failed_build_leaves_the_last_good_one():
    name = unique("tagged")
    first, _ = build(Template().from_base_image().run_cmd("echo 1 > /tmp/v"), f"{name}:stable")
    build(Template().from_template(f"{name}:stable").run_cmd("echo 2 >> /tmp/v"), name, tags=["next"])
    Template.assign_tags(f"{name}:next", ["default", "spare"])
    Template.remove_tags(name, "spare")
    assert {tag.tag for tag in Template.get_tags(name)} == {"stable", "next", "default"}
    assert (read(name, "/tmp/v"), read(f"{name}:{first.build_id}", "/tmp/v")) == ("1\n2\n", "1\n")

    with pytest.raises(BuildException, match="exit code 3") as failure:
        build(Template().from_base_image().run_cmd("echo $((6 * 7)) is wrong; exit 3"), f"{name}:stable")
    assert "42 is wrong" in str(failure.value)
    assert read(f"{name}:stable", "/tmp/v") == "1\n"
    assert [found.status.value for found in Template.list_builds(name).next_items()] == ["error", "ready", "ready"]
    assert Template.delete(name)


def test_a_build_in_flight_is_as_harbor_expects():
    name = unique("slow")
    with pytest.raises(TemplateException) as unknown:
        Template.get_tags(name)
    assert unknown.value.status_code == 404
    template = Template().from_base_image().run_cmd("echo begun; sleep 600")
    started = Template.build_in_background(template, f"{name}:t")
    assert [(tag.tag, tag.build_id) for tag in Template.get_tags(name)] == [("t", started.build_id)]
    with pytest.raises(BuildException, match=r"^409:"):
        Template.build_in_background(template, f"{name}:t")
    with pytest.raises(SandboxException, match="does not exist") as unfinished:
        Sandbox.create(f"{name}:{started.build_id}")
    assert unfinished.value.status_code == 404
    eventually(lambda: "begun" in [entry.message for entry in Template.get_build_status(started).log_entries])
    assert Template.delete(name)
