"""What a sandbox can reach. Every destination is a stand-in that the test made, in a namespace with no route out."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import pytest
from guests import PROGRAMS, Guest, Guests, small_guests
from harness import Server
from programs.internet import ECHO, HOST, NAMESERVER

GATEWAY = "192.0.0.1"
MODEL_PORT, OTHER_PORT = 7101, 7102
DESTINATIONS = {
    "a": "203.0.113.10",
    "b": "203.0.113.20",
    "alpha": "alpha.test",
    "beta": "www.beta.test",
    "private": "10.9.0.5",
    "private-name": "private.test",
    "link-local": "169.254.77.7",
}
INTERNET = "a b alpha beta"
ALL = "0.0.0.0/0"


@dataclass
class Row:
    reached: str
    declared: str = ""
    requested: dict[str, list[str]] = field(default_factory=dict)


TABLE = {
    "allow-list": Row("a alpha", requested={"denyOut": [ALL], "allowOut": ["203.0.113.10", "alpha.test"]}),
    "declared": Row(
        "b beta private",
        f'deny "{ALL}"; allow "203.0.113.0/27" "*.test" "10.9.0.5"',
        {"denyOut": ["203.0.113.10", "alpha.test"]},
    ),
    "default": Row(INTERNET),
    "closed": Row("", requested={"denyOut": [ALL]}),
    "deny-block": Row("b alpha beta", requested={"denyOut": ["203.0.113.0/25"], "allowOut": ["203.0.113.20"]}),
    "deny-wildcard": Row("a b alpha", requested={"denyOut": ["*.beta.test"]}),
    "allow-wildcard": Row("beta", requested={"denyOut": [ALL], "allowOut": ["*.beta.test"]}),
    "request-opens-nothing": Row(
        INTERNET, requested={"allowOut": [ALL, "10.9.0.0/16", "169.254.77.7", "private.test"]}
    ),
    "declared-opens-private": Row(f"{INTERNET} private private-name link-local", 'allow "10.9.0.0/16" "169.254.77.7"'),
}
# A microVM takes seconds to fork and to pause under emulation.
QUICK_IN_THE_LAB = ["declared"]
POOLS = "".join(
    f'pool "{name}" from="small" warm=0 {{ network {{ {declared} }} }}\n'
    for name, declared in [*((name, row.declared) for name, row in TABLE.items()), ("model", f"host-port {MODEL_PORT}")]
    if declared
)

# A refusal is prompt, so a timeout is reported apart from it.
PROBE = """
for target in %s; do
    { printf x >&3 && read -r -N1 -t 30 -u 3 answer; } 2>/dev/null 3<>"/dev/$target"
    case $? in 0) echo "$target";; 1) ;; *) echo "timeout:$target";; esac
done
"""


def probe(guest: Guest, targets: list[str]) -> set[str]:
    """Those of the `protocol/host/port` that echo."""
    return set(guest.server.cli("exec", guest.id, "bash", "-c", PROBE % " ".join(targets)).stdout.split())


def echoes(names: str) -> list[str]:
    return [f"{protocol}/{DESTINATIONS[name]}/{ECHO}" for name in names.split() for protocol in ("tcp", "udp")]


def assert_reaches(guest: Guest, names: str, when: str) -> None:
    assert probe(guest, echoes(" ".join(DESTINATIONS))) == set(echoes(names)), when


def change(guest: Guest, rules: dict[str, list[str]]) -> None:
    answer = guest.server.api("PUT", f"/sandboxes/{guest.id}/network", json=rules)
    assert answer.status_code == 204, answer.text


@contextmanager
def stand_in_internet(server: Server, *, as_system_resolver: bool = True) -> Iterator[None]:
    pids = server.host(f"{sys.executable} -IS {PROGRAMS / 'internet.py'} {MODEL_PORT} {OTHER_PORT}").split()
    undo = f"ip link delete standin; kill {' '.join(pids)}"
    try:
        if as_system_resolver:
            server.host(f"f=$(mktemp); echo nameserver {NAMESERVER} >$f; mount --bind $f /etc/resolv.conf; rm $f")
            undo += "; umount /etc/resolv.conf"
        yield
    finally:
        server.host(undo)


@pytest.fixture
def guests(server: Server) -> Iterator[Guests]:
    ranges = ["--private-range", "10.9.0.0/16", "--private-range", "169.254.77.7"]
    server.cli("project", "grant", "--project", "guests", "--host-port", MODEL_PORT, *ranges)
    with stand_in_internet(server), small_guests(server, POOLS) as guests:
        yield guests


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.parametrize("name", TABLE)
def test_a_policy_holds_after_a_fork_a_pause_and_a_change(name: str, server: Server, request: pytest.FixtureRequest):
    if server.backend == "firecracker" and name not in QUICK_IN_THE_LAB and not request.config.getoption("--slow"):
        pytest.skip("slow under emulation: run with --slow")
    guests, row = request.getfixturevalue("guests"), TABLE[name]
    parent = guests.create(name if row.declared else "small", network=row.requested)
    assert_reaches(parent, row.reached, "when new")
    (child,) = guests.fork(parent)
    assert_reaches(child, row.reached, "in a fork")
    child.pause()
    child.resume()
    assert_reaches(child, row.reached, "after a pause")
    change(child, {"denyOut": [ALL]})
    assert_reaches(child, "", "once closed")
    assert_reaches(parent, row.reached, "in the parent of a fork that changed")
    change(child, row.requested)
    assert_reaches(child, row.reached, "once changed back")


@pytest.mark.quick
@pytest.mark.both
def test_one_sandbox_goes_through_every_requested_policy_and_never_reaches_the_host_or_a_sibling(guests: Guests):
    guest, sibling = guests.create(), guests.create("model")
    for name, row in TABLE.items():
        if not row.declared:
            change(guest, row.requested)
            assert_reaches(guest, row.reached, name)

    # The server's own addresses: on the stand-in internet, on its link to the sandboxes, and as a guest's gateway.
    links = json.loads(guests.server.host("ip -4 -json address"))
    addresses = [entry["local"] for link in links if link["ifname"] != "lo" for entry in link["addr_info"]]
    assert HOST in addresses
    ports = [urlsplit(guests.server.url).port, MODEL_PORT, OTHER_PORT]
    targets = [f"{host}/{port}" for host in [*addresses, GATEWAY] for port in ports]
    # Every guest has the same address, so a sibling can be named only by what the router calls it.
    routes = guests.server.host(f"nsenter --net={guests.server.home}/network/router ip -json route")
    slots = [route["dst"] for route in json.loads(routes) if route["dev"].startswith("sb")]
    assert len(slots) >= 2
    sibling.serve("0.0.0.0", 8080)
    targets += [f"{host}/8080" for host in [*slots, "192.0.0.2"]]

    def accepting(guest: Guest, targets: list[str]) -> list[str]:
        script = f"for t in {' '.join(targets)}; do if true 2>/dev/null 3<>/dev/tcp/$t; then echo $t; fi; done"
        return guest.server.cli("exec", guest.id, "bash", "-c", script).stdout.split()

    for rules in ({}, {"allowOut": [ALL, "169.254.0.0/16", "240.0.0.0/4", HOST]}):
        change(guest, rules)
        assert accepting(guest, [f"203.0.113.10/{ECHO}", *targets]) == [f"203.0.113.10/{ECHO}"]
    assert probe(guest, [f"udp/{host}/{OTHER_PORT}" for host in [*addresses, GATEWAY]]) == set()
    assert accepting(sibling, targets) == [f"{GATEWAY}/{MODEL_PORT}", "192.0.0.2/8080"]


def test_the_api_stays_closed_when_it_listens_on_every_address(new_server):
    server = new_server(listen="0.0.0.0:0")
    port = urlsplit(server.url).port
    connect = (
        f"for host in {HOST} {GATEWAY}; do if true 2>/dev/null 3<>/dev/tcp/$host/{port}; then echo $host; fi; done"
    )
    with stand_in_internet(server), small_guests(server) as guests:
        assert server.host(f"bash -c 'true 3<>/dev/tcp/{HOST}/{port} && echo open'").strip() == "open"
        assert server.cli("--project", "guests", "exec", guests.create().id, "bash", "-c", connect).stdout == ""


def test_without_internet_access_nothing_is_reached_and_ipv6_has_no_way_out(guests: Guests):
    assert_reaches(guests.create(allow_internet_access=False), "", "without internet access")
    interfaces = {line.split()[-1] for line in guests.create().sh("cat /proc/net/if_inet6").splitlines()}
    assert interfaces == {"lo"}


@pytest.mark.quick
def test_a_bad_rule_is_refused_and_the_old_policy_stands(guests: Guests):
    guest = guests.create(network={"denyOut": ["203.0.113.10"]})
    answer = guest.server.api("PUT", f"/sandboxes/{guest.id}/network", json={"allowOut": ["http://alpha.test/x"]})
    assert answer.status_code == 400 and "alpha.test" in answer.json()["message"]
    assert_reaches(guest, "b alpha beta", "after a refusal")


def test_the_server_can_open_private_ranges_and_choose_resolvers(new_server):
    server = new_server(open_ranges="10.9.0.0/24, 192.168.7.7", resolvers=NAMESERVER)
    with stand_in_internet(server, as_system_resolver=False), small_guests(server) as guests:
        guest = guests.create()
        assert_reaches(guest, f"{INTERNET} private private-name", "with the range open")
        change(guest, {"denyOut": ["10.0.0.0/8"]})
        assert_reaches(guest, INTERNET, "with the range denied")

    for flag, value, advice in [
        ("--open-ranges", "0.0.0.0/0", "private range"),
        ("--open-ranges", "ten", "10.1.0.0/16"),
        ("--resolvers", "dns.test", "address"),
    ]:
        refusal = server.cli("status", flag, value, check=False)
        assert refusal.returncode != 0 and flag in refusal.stderr and advice in refusal.stderr


def test_the_hosts_firewall_keeps_its_own_rules_and_loses_ours(new_server, server: Server):
    rules = (
        "table ip theirs { chain forward { type filter hook forward priority 0; policy drop; tcp dport 9 accept; }; }"
    )
    server.host(f"nft '{rules}'")
    try:
        other = new_server()
        with stand_in_internet(other), small_guests(other) as guests:
            assert_reaches(guests.create(), INTERNET, "behind a chain that drops")
        links = set(other.host("ip -brief link | grep -o '^aenv[0-9]*'").split())
        other.cli("shutdown")
        (gone,) = links - set(server.host("ip -brief link | grep -o '^aenv[0-9]*'").split())
        left = server.host("nft list ruleset")
        assert "tcp dport 9 accept" in left and gone not in left
    finally:
        server.host("nft delete table ip theirs")
