"""A real server, and the real command line pointed at it."""

import copy
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
import leaks

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("AENV_BIN") or ROOT / "target/debug/aenv").absolute()
CACHE = Path(os.environ.get("AENV_CACHE_DIR") or "/var/cache/aenv")
STOCK_CRIU = CACHE / "bin/criu-stock"
EXAMPLE = ROOT / "examples/envs.aenv.kdl"
PYTHON = 'from debian="bookworm" { packages "python3"; }'
"""The source that the example has, and so one that is already in the cache."""

T = TypeVar("T")


def eventually(check: Callable[[], T], seconds: float = 60) -> T:
    """Waits until `check` gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (outcome := check()):
        assert time.monotonic() < deadline, f"still {outcome!r} after {seconds} s"
        time.sleep(0.05)
    return outcome


def variables(settings: Mapping[str, object]) -> dict[str, str]:
    return {f"AENV_{name.upper()}": str(value) for name, value in settings.items()}


class Server:
    """A server on the container backend, in a home of its own. A setting is named as in `debian_mirror=`."""

    backend = "container"
    wide = 64
    """How many children a wide fork has."""
    binary = BINARY
    """For the server and the command line."""

    def __init__(self, **settings: object) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="aenv-"))
        """For the client's files."""
        self.home = Path(str(settings.get("home") or self.folder / "home"))
        defaults = {"backend": self.backend, "listen": "127.0.0.1:0", "cache_dir": CACHE, "home": self.home}
        self.settings = {**defaults, **settings}
        self.url = self.key = self.admin_key = ""
        self.project_name = "default"
        (self.folder / "log").touch()
        self.file = self.folder / "envs.aenv.kdl"
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> Self:
        """Starts the server, at the same address if it has run before."""
        with open(self.folder / "log", "ab") as log:
            environment = _inherited() | variables(self.settings)
            process = self.process = subprocess.Popen(
                [self.binary, "serve"], env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

        def announced() -> str | None:
            assert process.poll() is None, f"the server ended as it started:\n{self.log()}"
            try:
                record = json.loads((self.home / "server.json").read_text())
            except FileNotFoundError:
                return None
            return str(record["url"]) if record["pid"] == process.pid else None

        self.url = eventually(announced) or ""
        self.settings["listen"] = self.url.partition("//")[2]
        self.key = self.admin_key = (self.home / "api-key").read_text().strip()
        return self

    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def kill(self, how: signal.Signals = signal.SIGKILL) -> None:
        assert self.process
        self.process.send_signal(how)
        self.wait()

    def wait(self) -> None:
        """Waits for the server's process to end."""
        assert self.process
        self.process.wait(120)

    def host(self, script: str) -> str:
        """Runs a shell command where the server runs."""
        done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=300, check=False)
        assert done.returncode == 0, f"`{script}` exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def remove_home(self) -> None:
        self.host(f"rm -rf --one-file-system {shlex.quote(str(self.home))}")

    def env(self) -> dict[str, str]:
        """What points the command line and the E2B SDKs at this server."""
        urls = dict.fromkeys(["AENV_URL", "E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"], self.url)
        keys = dict.fromkeys(["AENV_API_KEY", "E2B_API_KEY"], self.key)
        domain = f"localhost:{self.url.rpartition(':')[2]}"
        return urls | keys | {"E2B_DOMAIN": domain, "AENV_HOME": str(self.folder / "home")}

    def popen(self, *args: object, env: Mapping[str, str] | None = None, **options: Any) -> subprocess.Popen[Any]:
        """Starts the command line. Unless `options` say otherwise its output is piped, as text."""
        piped = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = _inherited() | self.env() | dict(env or {})
        return subprocess.Popen([self.binary, *map(str, args)], env=environment, **(piped | options))

    def cli(
        self, *args: object, check: bool = True, input: str | bytes | None = None, **options: Any
    ) -> subprocess.CompletedProcess[Any]:
        """Runs the command line. `options` are those of `popen`."""
        if input is not None:
            options = {"stdin": subprocess.PIPE, "text": isinstance(input, str)} | options
        with self.popen(*args, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout=500)
            finally:
                process.kill()
        command = shlex.join(["aenv", *map(str, args)])
        assert not check or process.returncode == 0, f"{command} exited with {process.returncode}:\n{stdout}{stderr}"
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def json(self, *args: object) -> Any:
        """Runs a verb with `--json`."""
        end = args.index("--") if "--" in args else len(args)
        return json.loads(self.cli(*args[:end], "--json", *args[end:]).stdout)

    def sh(self, sandbox: str, script: str) -> str:
        """A script's output, without the last line's end."""
        return str(self.cli("exec", sandbox, "sh", "-ec", script).stdout).removesuffix("\n")

    def fork(self, source: str, count: int = 1, *flags: object) -> list[str]:
        return str(self.cli("fork", source, "--count", count, *flags).stdout).split()

    def apply(self, text: str, *flags: object, **options: Any) -> subprocess.CompletedProcess[Any]:
        """Saves `text` as `self.file`, and applies it."""
        self.file.write_text(text)
        return self.cli("apply", self.file, *flags, **options)

    def api(
        self, method: str, path: str, *, headers: Mapping[str, str] | None = None, **options: Any
    ) -> httpx.Response:
        headers = {"X-API-Key": self.key} | dict(headers or {})
        # Loading the system's authorities would take longer than most calls do.
        options = {"timeout": 300, "verify": self.url.startswith("https")} | options
        return httpx.request(method, self.url + path, headers=headers, **options)

    def project(self, name: str) -> Self:
        """The same server as a key of that project sees it, with a folder of its own for files."""
        view = copy.copy(self)
        made = self.api("POST", "/aenv/v1/keys", json={"project": name}, headers={"X-API-Key": self.admin_key})
        view.key = made.raise_for_status().json()["key"]
        view.project_name = name
        view.file = Path(tempfile.mkdtemp(dir=self.folder)) / self.file.name
        return view

    def delete_sandboxes(self, project: str = "default") -> None:
        headers = {"X-API-Key": self.admin_key, "Aenv-Project": project}
        self.api("POST", "/aenv/v1/sandboxes/delete", json={"all": True}, headers=headers).raise_for_status()

    def delete_all_sandboxes(self) -> None:
        keys = self.api("GET", "/aenv/v1/keys", headers={"X-API-Key": self.admin_key}).raise_for_status().json()
        for project in {key["project"] or "default" for key in keys}:
            self.delete_sandboxes(project)

    def shutdown(self) -> None:
        self.api("POST", "/aenv/v1/shutdown", headers={"X-API-Key": self.admin_key}).raise_for_status()
        self.wait()

    @property
    def cgroup(self) -> str:
        """The name of the cgroup that holds one for each of the home's guests."""
        return leaks.cgroup_name(self.home)

    def leftovers(self) -> list[str]:
        """What the home holds on its host."""
        return self.host(leaks.script(self.home)).splitlines()

    def holders(self) -> list[int]:
        """The processes that keep snapshots' memory for containers."""
        assert self.process
        return [int(pid) for pid in self.host(f"pgrep --parent {self.process.pid} --exact criu-holder || :").split()]

    def stored(self) -> list[str]:
        """The layers and the parts of snapshots that the home keeps."""
        layers = f"find {self.home}/layers -type f ! -name remote.json ! -name holder"
        return self.host(f"find {self.home}/parts -mindepth 1 -maxdepth 1; {layers}").splitlines()

    def stop_for_good(self) -> None:
        try:
            self.delete_all_sandboxes()
        finally:
            self.shutdown()

    def close(self) -> None:
        """Stops the server, and fails if anything of it is left."""
        try:
            if not self.is_running() and self.leftovers():
                self.start()
            if self.is_running():
                self.stop_for_good()
            assert not self.leftovers(), f"{self.leftovers()}\n{self.log()}"
            assert "panicked" not in self.log(), self.log()
        finally:
            if self.is_running():
                self.kill()
            self.remove_home()
            shutil.rmtree(self.folder, ignore_errors=True)


def _inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(("AENV_", "E2B_"))}
