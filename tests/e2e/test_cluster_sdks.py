"""The tests of one host, unchanged, with a cluster in place of their server."""

import subprocess

import pytest
from cluster_support import POSTGRES
from harness import ROOT
from image_services import MINIO, installed

TESTS = ROOT / "tests/e2e"


def passes_on_a_cluster(*tests):
    installed(POSTGRES / "postgres"), installed(MINIO)
    command = [TESTS / "run", "--cluster", "--quiet", "-k", "not firecracker", *(f"{TESTS}/{it}" for it in tests)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and " passed" in done.stdout


def test_the_fork_graph_and_some_of_the_sdks_tests():
    passes_on_a_cluster(
        "test_jobs.py::test_the_second_round_starts_from_the_two_best_childrens_files_and_memory",
        "test_e2b_durable.py::test_ten_thousand_lines_cross_a_pause_a_resume_and_a_dropped_connection",
        "test_e2b_volumes.py",
    )


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_all_tests_of_the_sdks_the_proxy_and_fork_graphs():
    passes_on_a_cluster(
        "test_jobs.py", "test_proxy.py", "test_access.py", *sorted(path.name for path in TESTS.glob("test_e2b_*.py"))
    )
