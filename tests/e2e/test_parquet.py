"""Parquet datasets as pyarrow writes them: whole, damaged and too large."""

import datetime
import decimal
import json
import random
import resource

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from authoring import SMALL, plan, statuses
from harness import eventually
from test_dev import dev

ROWS = [
    {
        "id": f"Org/Repo__{number}",
        "cpus": 1 if number % 2 else None,
        "tests": [f"t{index}" for index in range(number % 3)],
        "meta": {"python": "3.10", "tags": ["a", "b"]},
        "patch": f"diff {number} " * 20,
    }
    for number in range(60)
]
NAMES = """
each "task" parquet="tasks.parquet" where="task.tests | length > 0" {
    each "test" list="{{task.tests}}" {
        volume "{{task.id | slug}}-{{test}}-{{task.cpus | default(2)}}-{{task.meta.python}}-{{task.meta.tags.1}}"
    }
}
"""
EXPECTED = {
    f"org-repo-{number}-{test}-{row['cpus'] or 2}-3.10-b" for number, row in enumerate(ROWS) for test in row["tests"]
}


def save(team, table=None, name="tasks.parquet", **options):
    path = team.file.parent / name
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(ROWS) if table is None else table, path, **options)
    return path


def declared(team, text):
    return set(plan(team, text))


def check(team, text):
    """With too little memory for a file that unpacks without bounds."""
    team.file.write_text(text)
    with team.popen(
        "check", team.file, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (3 << 30,) * 2)
    ) as run:
        _, errors = run.communicate(timeout=60)
    assert run.returncode in (0, 1) and "panicked" not in errors, errors
    return run.returncode, " ".join(errors.replace("│", " ").split())


def refusal(team, text=NAMES):
    code, errors = check(team, text)
    assert code == 1
    return errors


def chunks(path, column):
    """The start and the size of each of the column's chunks."""
    metadata = pq.read_metadata(path)
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema == column:
                yield chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size


def overwrite(path, start, data):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(data)


@pytest.mark.quick
def test_rows_become_jobs_with_their_own_variables_and_commands(team):
    hostile = "$(touch /ran) {{task.id}} $HOME"
    table = pa.table(
        {
            "id": ["A/1", "B/2", "C/3"],
            "env": pa.array([[("N", "3"), ("TEXT", hostile)], [("N", "4")], []], pa.map_(pa.string(), pa.string())),
            "grade": ["test ! -e /ran && echo $((N + ${#TEXT}))", "echo $((N * N))", "exit 1"],
        }
    )
    save(team, table.slice(0, 1), "data/train-0.parquet")
    save(team, table.slice(1), "data/train-1.parquet")
    team.apply(f"""
        each "task" parquet="data/train-*.parquet" where="task.id != 'C/3'" {{
            template "shared" {{ {SMALL} }}
            fork "try-{{{{task.id | slug}}}}" from="shared" count=1 {{
                env "{{{{task.env}}}}"
                score script="{{{{task.grade}}}}"
            }}
        }}
    """)
    assert set(statuses(team)) == {"shared", "try-a-1", "try-b-2"}
    assert [team.json("results", job)[0]["score"] for job in ("try-a-1", "try-b-2")] == [3 + len(hostile), 16]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4"])
def test_every_usual_way_to_write_gives_the_same_nodes(team, compression, version):
    deltas = {"id": "DELTA_BYTE_ARRAY", "tests.list.element": "DELTA_LENGTH_BYTE_ARRAY", "cpus": "DELTA_BINARY_PACKED"}
    for options in (
        {},
        {"row_group_size": 7, "write_page_checksum": True, "use_compliant_nested_type": False},
        {"use_dictionary": False, "column_encoding": deltas, "data_page_size": 16, "write_batch_size": 4},
    ):
        save(team, compression=compression, data_page_version=version, **options)
        assert declared(team, NAMES) == EXPECTED


def test_each_type_has_its_text(team):
    columns = {
        "flag": (pa.array([True]), "true"),
        "big": (pa.array([2**64 - 1], pa.uint64()), str(2**64 - 1)),
        "zero": (pa.array([0.0]), "0.0"),
        "single": (pa.array([0.1], pa.float32()), "0.1"),
        "nan": (pa.array([float("nan")]), "none"),
        "nothing": (pa.array([None]), "none"),
        "price": (pa.array([decimal.Decimal("3.10")]), "3.10"),
        "day": (pa.array([datetime.date(2024, 2, 29)]), "2024-02-29"),
        "category": (pa.array(["x"]).dictionary_encode(), "x"),
        "large": (pa.array(["é"], pa.large_string()), "é"),
        "nested": (pa.array([[{"a": [1, None]}]]), json.dumps([{"a": [1, None]}])),
    }
    save(team, pa.table({name: array for name, (array, _) in columns.items()}))
    team.file.with_name("texts.json").write_text(json.dumps([{name: text for name, (_, text) in columns.items()}]))
    volumes = "\n".join(
        f"""volume "{name}" where="row.{name} | default('none') | trim == text.{name}" """ for name in columns
    )
    text = f'each "row" parquet="tasks.parquet" {{ each "text" json="texts.json" {{\n{volumes}\n}} }}'
    assert declared(team, text) == set(columns)


def test_only_the_columns_and_the_row_groups_in_use_are_read(team):
    path = save(team, row_group_size=20)
    for start, size in [*chunks(path, "patch"), list(chunks(path, "id"))[2]]:
        overwrite(path, start, b"\xff" * size)
    assert len(declared(team, NAMES.replace("where=", "limit=20 where="))) == 30
    assert "cannot read the column `id`" in refusal(team) and "item 41 of tasks.parquet" in refusal(team)
    errors = refusal(team, """each "task" parquet="tasks.parquet" { volume "{{task.patch | default('x')}}" }""")
    assert "cannot read the column `patch`" in errors and "it is damaged" in errors
    assert "did you mean `patch`?" in refusal(team, 'each "task" parquet="tasks.parquet" { volume "{{task.pach}}" }')


def test_a_file_that_is_not_whole_is_refused_with_the_cause(team):
    path = save(team)
    whole = path.read_bytes()
    for content, cause in [
        (b"", "not a Parquet file"),
        (b'{"id": 1}\n', "`jsonl=`"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PAR1", "its end is missing"),
        (whole[:-100], "its end is missing"),
        (whole[:-8] + b"\xff\xff\xff\x7fPAR1", "its end is missing"),
        (whole[:4] + whole[1000:], "it is damaged"),
    ]:
        path.write_bytes(content)
        assert cause in refusal(team)
    save(team, compression="brotli")
    assert "write it with Snappy" in refusal(team)
    save(team, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"Repo__7", b"Repo__x", 1))
    assert "checksum" in refusal(team)


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_no_damage_crashes_it(team, compression):
    path = save(team, pa.Table.from_pylist(ROWS).drop_columns("patch"), compression=compression, store_schema=False)
    whole = path.read_bytes()
    chance = random.Random(1)
    refused = 0
    for _ in range(100):
        path.write_bytes(whole)
        overwrite(path, chance.randrange(len(whole) - 8), chance.randbytes(chance.choice([1, 4])))
        refused += check(team, NAMES)[0]
    assert refused > 20


def test_a_small_file_that_stands_for_too_much_is_refused(team):
    text = 'each "task" parquet="tasks.parquet" { volume "v{{task.v | length}}" }'

    def one_list(values):
        return pa.table({"v": pa.ListArray.from_arrays([0, len(values)], values)})

    repeated = pa.DictionaryArray.from_arrays(pa.repeat(0, 2000), ["x" * (1 << 20)])
    for table, cause in [
        (pa.table({"v": pa.repeat(1, 500_001)}), "more items than the limit of 500000"),
        (one_list(repeated), "more than the limit of 1024 MiB"),
        (pa.table({f"c{number}": pa.nulls(0) for number in range(10_001)}), "limit of 10000 fields"),
    ]:
        save(team, table, compression="zstd")
        assert cause in refusal(team, text)
    # Each value shares all but its end with the one before.
    prefixed = one_list(pa.repeat(pa.scalar("x" * (1 << 16)), 17_000))
    save(team, prefixed, use_dictionary=False, column_encoding={"v.list.element": "DELTA_BYTE_ARRAY"})
    assert "more than the limit of 1024 MiB" in refusal(team, text)


@pytest.mark.parametrize("compression", ["gzip", "zstd", "snappy"])
def test_a_page_is_not_unpacked_past_what_the_footer_states(team, compression):
    def varint(number):
        """Four bytes of Thrift, whatever the size."""
        groups = [(number << 1 >> shift) & 0x7F for shift in (0, 7, 14, 21)]
        return bytes([group | 0x80 for group in groups[:3]] + groups[3:])

    path = save(team, pa.table({"v": ["x" * (8 << 20)]}), compression=compression, use_dictionary=False)
    stated = varint(pq.read_metadata(path).row_group(0).column(0).total_uncompressed_size)
    assert stated in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(stated, varint(1000)))
    errors = refusal(team, 'each "task" parquet="tasks.parquet" { volume "v{{task.v | length}}" }')
    assert "a page holds more than the file says" in errors


def test_dev_follows_a_changed_file_and_a_new_one_that_matches(team):
    save(team, pa.table({"id": ["first"]}), "data/a.parquet")
    team.file.write_text(
        f'each "task" parquet="data/**/*.parquet" {{ template "{{{{task.id}}}}" lazy=#true {{ {SMALL} }} }}'
    )
    with dev(team) as session:
        session.wait_for("Waiting for a change")

        def names():
            return {row["name"] for row in team.json("template", "ls", "--project", session.project)}

        save(team, pa.table({"id": ["edited"]}), "data/a.parquet")
        eventually(lambda: "edited" in names())
        session.wait_for("Waiting for a change")
        save(team, pa.table({"id": ["added"]}), "data/more/b.parquet")
        eventually(lambda: "added" in names())


def test_an_evaluation_of_a_whole_dataset_loads_from_one_file(team):
    rows = [
        {"instance_id": f"t{number}", "repo": repo, "image": f"localhost:1/SWE/{number}", "test_patch": "{{x}} $(y)"}
        for number, repo in enumerate(["pallets/flask", "sympy/sympy"] * 600)
    ]
    save(team, pa.Table.from_pylist(rows), "swe.parquet")
    team.file.write_text("""
        each "task" parquet="swe.parquet" where="task.repo != 'sympy/sympy'" limit=500 {
            template "{{task.instance_id}}" lazy=#true { from image="{{task.image | lower}}"; cpus "{{task.cpus | default(2)}}" }
            fork "try-{{task.instance_id}}" from="{{task.instance_id}}" count=8 {
                upstream "model" url="https://llm.example.com" { header Authorization="Bearer" secret="MODEL_KEY" }
                run "agent --solve" timeout="20m"
                run "git -C /testbed diff > /tmp/patch"
                grade from="{{task.instance_id}}" {
                    take "/tmp/patch"
                    write "/tmp/tests" "{{task.test_patch}}"
                    score "grade /tmp/patch /tmp/tests"
                }
            }
        }
    """)  # noqa: E501
    drawn = team.cli("graph", team.file, "--format", "dot").stdout
    assert drawn.count("try-t998") > 0 and "try-t1000" not in drawn and "try-t997" not in drawn
