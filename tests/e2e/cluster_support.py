"""A cluster of real processes. Each node has a network namespace, joined by a bridge to PostgreSQL and an S3 server."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import httpx
import image_services
from harness import BINARY, CACHE, Server, eventually, variables
from image_services import answers, daemon, installed, run

BRIDGE, HUB = "cluster0", "10.77.0.1"
S3 = f"{HUB}:9000"
POSTGRES = CACHE / "postgres/bin"
LEASE_SECONDS = 9
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]

_numbers = itertools.count(2)


def sql(database: str, statement: str) -> str:
    return run(POSTGRES / "psql", "--no-psqlrc", "--tuples-only", "--no-align", database, "-c", statement).strip()


class Postgres:
    """The server at `HUB`."""

    def __init__(self, data: Path) -> None:
        self.data, self.running = data, contextlib.ExitStack()

    def start(self) -> None:
        def is_ready() -> bool:
            return subprocess.run([POSTGRES / "pg_isready", "--quiet", "--host", HUB], check=False).returncode == 0

        command = [*NOBODY, POSTGRES / "postgres", "-D", self.data, "-h", HUB, "-k", "", "-c", "fsync=off"]
        self.running.enter_context(daemon(self.data.parent, command, is_ready))

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        """SIGINT ends every session, where SIGTERM would wait for them. SIGQUIT is a crash."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            os.kill(int((self.data / "postmaster.pid").read_text().split()[0]), how)
        self.running.close()

    @contextlib.contextmanager
    def stopped(self, how: signal.Signals = signal.SIGINT) -> Iterator[None]:
        self.stop(how)
        try:
            yield
        finally:
            self.start()

    def silent(self) -> contextlib.AbstractContextManager[None]:
        return silent(5432)


class ObjectStore:
    """The S3 server at `HUB`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.running = folder, contextlib.ExitStack()
        (folder / "data" / image_services.BUCKET).mkdir(parents=True)

    def start(self) -> None:
        command = [installed(image_services.MINIO), "server", "--quiet", "--address", S3, self.folder / "data"]
        health = f"http://{S3}/minio/health/cluster"
        self.running.enter_context(daemon(self.folder, command, lambda: answers(health), image_services.MINIO_ENV))

    @contextlib.contextmanager
    def killed(self) -> Iterator[None]:
        server = run("ss", "-Htlnp", "sport", "9000").partition("pid=")[2].partition(",")[0]
        os.kill(int(server), signal.SIGKILL)
        self.running.close()
        try:
            yield
        finally:
            self.start()


@contextlib.contextmanager
def silent(port: int) -> Iterator[None]:
    """Meanwhile what is sent to this port of `HUB` vanishes, as if its host had."""
    chain = f"chain input {{ type filter hook input priority 0; tcp dport {port} drop; }}"
    run("nft", "--file", "-", input=f"table inet outage {{\n{chain}\n}}\n")
    try:
        yield
    finally:
        run("nft", "delete", "table", "inet", "outage")


@contextlib.contextmanager
def services() -> Iterator[tuple[Postgres, ObjectStore]]:
    """The bridge, with PostgreSQL and an S3 server at `HUB`."""
    installed(POSTGRES / "postgres")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-services-")))
        folder.chmod(0o755)
        run("ip", "link", "add", BRIDGE, "address", "02:00:00:77:00:01", "up", "type", "bridge")
        stack.callback(run, "ip", "link", "delete", BRIDGE)
        run("ip", "address", "add", f"{HUB}/24", "dev", BRIDGE)

        data = folder / "postgres/data"
        data.mkdir(parents=True)
        shutil.chown(data, 65534, 65534)
        run(
            *NOBODY, POSTGRES / "initdb", "--username=aenv", "--no-sync", "--locale=C", "--encoding=UTF8", data, cwd="/"
        )
        (data / "pg_hba.conf").write_text("host all aenv samenet trust\n")
        key = ["-newkey", "ed25519", "-nodes", "-keyout", data / "server.key"]
        run(*NOBODY, "openssl", "req", "-x509", *key, "-subj", "/CN=postgres", "-out", data / "server.crt")
        with open(data / "postgresql.conf", "a") as settings:
            settings.write("ssl = on\n")
        postgres = Postgres(data)
        stack.callback(postgres.stop)
        postgres.start()

        store = ObjectStore(folder / "s3")
        stack.callback(store.running.close)
        store.start()
        yield postgres, store


def new_stores() -> dict[str, str]:
    """The settings for an empty database and an empty part of the bucket."""
    name = f"c{uuid.uuid4().hex}"
    sql(f"postgres://aenv@{HUB}/postgres", f"CREATE DATABASE {name}")
    return {"database": f"postgres://aenv@{HUB}/{name}", **image_services.object_store(S3, name)}


class Host:
    """A network namespace on the bridge."""

    def __init__(self) -> None:
        number = next(_numbers)
        self.address, self.link = f"10.77.0.{number}", f"host{number}"
        self.holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        namespace = f"/proc/{self.holder.pid}/ns/net"
        eventually(lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"))
        self.enter = ["nsenter", f"--net={namespace}"]
        run("ip", "link", "add", self.link, "up", "type", "veth", "peer", "eth0", "netns", self.holder.pid)
        self.plug(True)
        script = f"link set lo up\nlink set eth0 up\naddress add {self.address}/24 dev eth0\n"
        run(*self.enter, "ip", "-batch", "-", input=script)

    def plug(self, plugged: bool) -> None:
        """Unplugged, its packets vanish in both directions, and nobody is told."""
        run("ip", "link", "set", self.link, *(["master", BRIDGE] if plugged else ["nomaster"]))

    def close(self) -> None:
        run("ip", "link", "delete", self.link)
        self.holder.kill()
        self.holder.wait()


class Role(Server):
    """One process of a cluster: `aenv ARGUMENTS` under `wrapper`, with these settings and variables."""

    def __init__(
        self,
        arguments: Sequence[str],
        address: str,
        wrapper: Sequence[object] = (),
        environment: Mapping[str, str] | None = None,
        binary: Path = BINARY,
        **settings: object,
    ) -> None:
        super().__init__(**{"listen": address, "lease": f"{LEASE_SECONDS}s", **settings})
        self.command = [*map(str, wrapper), str(binary), *arguments]
        self.environment = {"PATH": os.environ["PATH"], **(environment or {})}
        self.url = f"http://{address}"

    def launch(self) -> Self:
        with open(self.folder / "log", "ab") as log:
            environment = self.environment | variables(self.settings)
            self.process = subprocess.Popen(
                self.command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self

    def is_healthy(self) -> bool:
        assert self.is_running(), f"{self.command} has ended:\n{self.log()}"
        return answers(f"{self.url}/health")

    def start(self) -> Self:
        eventually(self.launch().is_healthy)
        return self

    def signal(self, how: signal.Signals) -> None:
        assert self.process
        self.process.send_signal(how)

    def guests(self) -> set[str]:
        """The sandboxes that have processes on this node, according to the kernel."""
        groups = (line.rpartition("/") for line in self.host("cat /proc/[0-9]*/cgroup 2>/dev/null || true").split())
        return {name for parent, _, name in groups if parent.endswith(f"/{self.cgroup}")}

    def stop_for_good(self) -> None:
        self.signal(signal.SIGCONT)
        self.kill(signal.SIGTERM)


class Cluster(Server):
    """As its clients see it. The SDKs' calls go to its first gateway, and their sandboxes' traffic to its last."""

    postgres: Postgres
    store: ObjectStore

    def __init__(self, **settings: object) -> None:
        """Every role gets `settings`."""
        super().__init__()
        self.key = self.admin_key = f"e2b_{uuid.uuid4().hex}{uuid.uuid4().hex[:8]}"
        self.join_token = uuid.uuid4().hex
        self.stores = new_stores()
        self.common = settings
        self.by_gateway = {"c"}
        """The nodes that have no connection to the database."""
        self.gateways: list[Role] = []
        self.schedulers: list[Role] = []
        self.nodes: dict[str, Role] = {}
        self.hosts: dict[str, Host] = {}

    def start(self, nodes: str = "abc") -> Self:
        """Three nodes, two gateways and a scheduler."""
        for _ in range(2):
            address = image_services.free_address()
            settings = {"database": self.stores["database"], "listen": address.replace("127.0.0.1", "0.0.0.0")}
            gateway = Role(["serve", "--role", "gateway"], address, (), None, self.binary, **settings | self.common)
            self.gateways.append(gateway.launch())
        for name in nodes:
            self.add_node(name)
        self.add_scheduler()
        return self.wait_for_roles()

    def add_node(self, name: str) -> None:
        host = self.hosts[name] = Host()
        arguments = ["serve", "--role", "node", "--node-name", name, "--registry-timeout", "8s"]
        settings = {**self.stores, **self.common}
        if name in self.by_gateway:
            del settings["database"]
            settings["gateway"] = ",".join(role.url.replace("127.0.0.1", HUB) for role in self.gateways)
            settings["join_token"] = self.join_token
        self.nodes[name] = Role(arguments, f"{host.address}:8000", host.enter, None, self.binary, **settings).launch()

    def wait_for_roles(self) -> Self:
        for role in self.roles():
            eventually(role.is_healthy)
        self.url, self.process = self.gateways[0].url, self.gateways[0].process
        self.wait_for(**dict.fromkeys(self.nodes, "ready"))
        return self

    def add_scheduler(self) -> Role:
        """One with an empty home."""
        address = image_services.free_address()
        settings = {**self.stores, "api_key": self.admin_key, "join_token": self.join_token, **self.common}
        self.schedulers.append(
            Role(["serve", "--role", "scheduler"], address, (), None, self.binary, **settings).start()
        )
        return self.schedulers[-1]

    def leader(self) -> Role:
        address = self.sql("SELECT address FROM cluster_scheduler")
        return next(role for role in self.schedulers if role.url == f"http://{address}")

    def roles(self) -> list[Role]:
        return [*self.nodes.values(), *self.schedulers, *self.gateways]

    def sql(self, statement: str) -> str:
        return sql(self.stores["database"], statement)

    def objects(self) -> list[str]:
        """The keys in its part of the bucket."""
        return image_services.s3_keys(S3, self.stores["object_store"])

    def rows(self) -> dict[str, Any]:
        answer = self.api("GET", "/aenv/v1/nodes", headers={"X-API-Key": self.admin_key})
        return {row["name"]: row for row in answer.raise_for_status().json()}

    def wait_for(self, **states: str) -> None:
        eventually(lambda: states.items() <= {name: row["state"] for name, row in self.rows().items()}.items())

    def where(self, sandbox: str) -> list[str]:
        """The nodes on which it has processes."""
        return [name for name, node in self.nodes.items() if sandbox in node.guests()]

    @contextlib.contextmanager
    def only_on(self, name: str) -> Iterator[None]:
        """Meanwhile, new sandboxes start on this node. The others must have none that may not move."""
        others = [other for other in self.nodes if other != name]
        for other in others:
            self.cli("node", "drain", other)
        yield
        for other in others:
            self.cli("node", "undrain", other)

    def env(self) -> dict[str, str]:
        return super().env() | {"E2B_SANDBOX_URL": self.gateways[-1].url}

    def log(self) -> str:
        tails = (f"{role.command[-4:]} at {role.url}:\n{role.log()[-1000:]}" for role in self.roles())
        return "\n".join(tails)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            for host in self.hosts.values():
                stack.callback(host.close)
                host.plug(True)
            for role in [*self.gateways, *self.schedulers]:
                stack.callback(role.close)
            try:
                # A test that failed may have left any of them frozen.
                for role in self.roles():
                    role.signal(signal.SIGCONT)
                with contextlib.suppress(httpx.TransportError):
                    self.delete_all_sandboxes()
            finally:
                with ThreadPoolExecutor() as pool:
                    closings = [pool.submit(node.close) for node in self.nodes.values()]
                for closing in closings:
                    closing.result()


@contextlib.contextmanager
def running_cluster(**settings: object) -> Iterator[Cluster]:
    with services() as (postgres, store), contextlib.closing(Cluster(**settings)) as cluster:
        cluster.postgres, cluster.store = postgres, store
        yield cluster.start()
