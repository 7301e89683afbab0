"""What passes between the roles, what they ask of the database, and what they leave in the bucket."""

import contextlib
import signal
import socket
import struct
import threading
import time
import uuid

from cluster_support import Role, running_cluster
from harness import eventually
from sdk_support import busybox_image
from test_cluster import FILE, declare, read_through, remembering, tell
from test_cluster_moves import move

ETHERNET_IP, ALL_PROTOCOLS, SO_RCVBUFFORCE = 0x0800, 3, 33
LOOPBACK = socket.inet_aton("127.0.0.1")


@contextlib.contextmanager
def captured():
    """Gives what TCP carries in the tests' own network namespace, by the addresses and ports of each direction."""
    streams, done = {}, threading.Event()

    def listen(tap):
        while True:
            try:
                packet, (_, protocol, *_) = tap.recvfrom(1 << 17)
            except TimeoutError:
                if done.is_set():
                    return
                continue
            if protocol == ETHERNET_IP and packet[9] == socket.IPPROTO_TCP:
                segment = packet[(packet[0] & 15) * 4 :]
                ends = (packet[12:16], *struct.unpack(">HH", segment[:4]))
                streams.setdefault(ends, bytearray()).extend(segment[(segment[12] >> 4) * 4 :])

    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(ALL_PROTOCOLS)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 256 << 20)
        tap.settimeout(0.02)
        listener = threading.Thread(target=listen, args=[tap])
        listener.start()
        try:
            yield streams
        finally:
            done.set()
            listener.join()


def test_no_key_token_or_file_passes_between_roles_in_the_clear_and_gc_empties_the_bucket(tmp_path):
    upload, written, page = (uuid.uuid4().hex for _ in range(3))
    with captured() as streams, running_cluster() as cluster:
        cluster.apply(FILE.format(image=busybox_image(tmp_path / "image")))
        (cluster.folder / "uploaded").write_text(upload)
        steps = 'snapshot "copied" from="box" { copy "uploaded" "/it"; }\n'
        file = declare(cluster, steps + 'fork "job" from="copied" count=1 { run "true"; collect "/it"; }')
        sandbox = remembering(cluster, "kept")
        token = cluster.api("POST", f"/aenv/v1/sandboxes/{sandbox}/connect").json()["access_token"]
        cluster.cli("exec", sandbox, "sh", "-c", f"echo {written} >/etc/hostname; echo {page} >/www/index.html")
        assert read_through(cluster.gateways[1], sandbox, x_access_token=token).text.strip() == written
        assert cluster.api("GET", f"/proxy/{sandbox}/8080/").text.strip() == page
        move(cluster, sandbox)
        cluster.cli("pause", sandbox)
        cluster.cli("publish", "copied")
        secret = cluster.sql("SELECT secret FROM cluster_scheduler")
        clients_ports = {int(role.url.rpartition(":")[2]) for role in cluster.gateways}
        database_users = cluster.sql("SELECT DISTINCT host(client_addr) FROM pg_stat_activity").split()
        assert [host.address in database_users for host in cluster.hosts.values()] == [True, True, False]

        # What a node that is lost held goes too.
        folders = {"agents", "blobs", "cluster-parts", "files", "holds", "layers", "parts", "snapshots"}
        assert folders <= {key.partition("/")[0] for key in cluster.objects()}
        cluster.nodes["a"].kill()
        cluster.wait_for(a="lost")
        cluster.cli("gc")
        assert tell(cluster, *cluster.fork(sandbox)) == "kept"
        cluster.delete_sandboxes()
        cluster.cli("unpublish", "copied")
        for declared in (file, cluster.file):
            cluster.cli("destroy", declared)
        # A host may write what it has read of a layer for a second after it has closed it.
        time.sleep(1.5)
        cluster.cli("gc")
        assert cluster.objects() == []

    def is_clients(source, *ports):
        return source == LOOPBACK and clients_ports & {*ports}

    of_clients = b"".join(data for ends, data in streams.items() if is_clients(*ends))
    # The object store has whatever TLS its operator gives it, and this one has none.
    of_roles = b"".join(data for ends, data in streams.items() if not is_clients(*ends) and 9000 not in ends)
    known_to_clients = [cluster.key, token, upload, written, page]
    assert all(text.encode() in of_clients for text in known_to_clients) and len(of_roles) > 1 << 20
    assert [text for text in [*known_to_clients, secret, cluster.join_token] if text.encode() in of_roles] == []


def test_a_gateway_remembers_routes_and_keys_but_never_a_revoked_one(tmp_path):
    with running_cluster() as cluster:
        team = cluster.project("team")
        team.apply(FILE.format(image=busybox_image(tmp_path / "image")))
        sandbox, gateway = remembering(team, "kept"), cluster.gateways[1]
        assert read_through(gateway, sandbox, x_api_key=team.key).status_code == 200
        # No query can find it from here on, and no scheduler is there to ask.
        cluster.sql("ALTER TABLE cluster_sandboxes RENAME running TO hidden")
        leader = cluster.leader()
        leader.signal(signal.SIGSTOP)
        assert read_through(gateway, sandbox, x_api_key=team.key).status_code == 200
        leader.signal(signal.SIGCONT)
        cluster.sql("ALTER TABLE cluster_sandboxes RENAME hidden TO running")

        (key,) = [it["id"] for it in cluster.api("GET", "/aenv/v1/keys").json() if it["project"] == "team"]
        assert read_through(gateway, sandbox, x_api_key=team.key).status_code == 200
        new = cluster.api("POST", f"/aenv/v1/keys/{key}/rotate").json()["key"]
        assert [read_through(gateway, sandbox, x_api_key=it).status_code for it in (team.key, new)] == [401, 200]

        settings = {**cluster.nodes["c"].settings, "join_token": "x" * 32, "home": tmp_path / "home"}
        del settings["listen"]
        with contextlib.closing(Role(["serve", "--role", "node"], "127.0.0.1:0", **settings).launch()) as stranger:
            eventually(lambda: "does not know this --join-token" in stranger.log())
        assert cluster.rows().keys() == cluster.nodes.keys()
