"""Fixtures that the image tests share. `conftest.py` loads them."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import image_proxy
import image_services
import pytest
from harness import Server
from image_tools import Layout

PASSWORD = "open sesame"
PASSWORD_HASH = "$2b$04$abcdefghijklmnopqrstuu/LVz6MZlItEy42I2juLihZ66HnQx/cy"


@pytest.fixture(scope="session")
def layout(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Layout]:
    folder = tmp_path_factory.mktemp("images")
    yield Layout(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def registry_storage(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    folder = tmp_path_factory.mktemp("registry-storage")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def registry(tmp_path_factory: pytest.TempPathFactory, registry_storage: Path) -> Iterator[str]:
    with image_services.registry(tmp_path_factory.mktemp("registry"), registry_storage) as address:
        yield address


@pytest.fixture(scope="session")
def private_registry(tmp_path_factory: pytest.TempPathFactory, registry_storage: Path) -> Iterator[str]:
    """It has the images of `registry`, for the user `alice` with `PASSWORD`."""
    folder = tmp_path_factory.mktemp("private-registry")
    (folder / "users").write_text(f"alice:{PASSWORD_HASH}\n")
    settings = {"auth": "htpasswd", "auth_htpasswd_realm": "tests", "auth_htpasswd_path": folder / "users"}
    with image_services.registry(folder, registry_storage, **settings) as address:
        yield address


@pytest.fixture(scope="session")
def busybox(layout: Layout, registry: str) -> str:
    """The reference of a small image."""
    return layout.push("busybox", registry)


@pytest.fixture(scope="session")
def s3_folder(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    folder = tmp_path_factory.mktemp("s3")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def s3(s3_folder: Path) -> Iterator[str]:
    with image_services.s3(s3_folder) as address:
        yield address


@pytest.fixture
def registry_proxy(registry: str) -> Iterator[image_proxy.Proxy]:
    with image_proxy.proxy(registry) as proxy:
        yield proxy


@pytest.fixture
def s3_proxy(s3: str) -> Iterator[image_proxy.Proxy]:
    with image_proxy.proxy(s3) as proxy:
        yield proxy


@pytest.fixture
def prefix() -> str:
    """A part of the bucket that no other test uses."""
    return uuid.uuid4().hex


@pytest.fixture
def image_server(new_server: Callable[..., Server], tmp_path: Path) -> Callable[..., Server]:
    """As `new_server`, but Docker's configuration is `docker.json` in `tmp_path`, and never the user's."""
    return lambda **settings: new_server(docker_config=tmp_path / "docker.json", **settings)
