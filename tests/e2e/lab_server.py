"""A server on Firecracker, in the lab."""

import pytest


@pytest.fixture(scope="session")
def new_lab_server():
    pytest.skip("this build has no Firecracker backend")
