"""A stand-in internet. Run it as root, in a network namespace with no route out.

It stays in the background as two processes, whose ids it prints. One is the internet, in a namespace of its own: hosts
that echo TCP and UDP, and a nameserver. The other echoes on the ports of the host that are given as arguments.
"""

import contextlib
import ctypes
import os
import selectors
import socket
import struct
import subprocess
import sys
from collections.abc import Callable
from functools import partial

HOST = "198.51.100.1"
NAMESERVER = "198.51.100.2"
ECHO = 7000
# Looking a name up may open its address, so no address is both named and tried by number.
UNNAMED = ["203.0.113.10", "203.0.113.20", "10.9.0.5", "169.254.77.7"]
NAMES = {"alpha.test": "203.0.113.210", "www.beta.test": "203.0.113.220", "private.test": "10.9.0.6"}
ROUTES = ["203.0.113.0/24", "10.9.0.0/24", "169.254.77.0/24"]
CLONE_NEWNET = 0x40000000


def ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def look_up(query: bytes) -> bytes:
    end, labels = 12, []
    while length := query[end]:
        labels.append(query[end + 1 : end + 1 + length].decode().lower())
        end += 1 + length
    address = NAMES.get(".".join(labels))
    record = b""
    if address and query[end + 1 : end + 3] == b"\0\1":
        record = struct.pack(">HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(address)
    header = query[:2] + struct.pack(">5H", 0x8180 if address else 0x8183, 1, bool(record), 0, 0)
    return header + query[12 : end + 5] + record


class Services:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def echo(self, address: str, port: int) -> None:
        self._watch(socket.create_server((address, port)), lambda server: self._watch(server.accept()[0], self._repeat))
        self.datagrams(address, port, lambda data: data)

    def datagrams(self, address: str, port: int, answer: Callable[[bytes], bytes]) -> None:
        def reply(server: socket.socket) -> None:
            data, peer = server.recvfrom(4096)
            server.sendto(answer(data), peer)

        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind((address, port))
        self._watch(server, reply)

    def serve_in_background(self) -> int:
        if pid := os.fork():
            self._selector.close()
            return pid
        os.setsid()
        for descriptor in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        while True:
            for key, _ in self._selector.select():
                with contextlib.suppress(OSError):
                    key.data()

    def _watch(self, source: socket.socket, handle: Callable[[socket.socket], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, partial(handle, source))

    def _repeat(self, client: socket.socket) -> None:
        if data := client.recv(4096):
            client.sendall(data)
        else:
            self._selector.unregister(client)
            client.close()


def main(host_ports: list[int]) -> None:
    host = Services()
    for port in host_ports:
        host.echo("0.0.0.0", port)
    host_pid = host.serve_in_background()
    print(host_pid, flush=True)

    if ctypes.CDLL(None).unshare(CLONE_NEWNET) != 0:
        sys.exit("cannot make a network namespace")
    addresses = [*UNNAMED, *NAMES.values()]
    ip(
        "link set lo up",
        f"link add wan type veth peer name standin netns {host_pid}",
        f"address add {NAMESERVER}/24 dev wan",
        "link set wan up",
        *(f"address add {address} dev lo" for address in addresses),
    )
    internet = Services()
    for address in addresses:
        internet.echo(address, ECHO)
    internet.datagrams(NAMESERVER, 53, look_up)
    print(internet.serve_in_background(), flush=True)

    with open(f"/proc/{host_pid}/ns/net") as namespace:
        if ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) != 0:
            sys.exit("cannot return to the host's network namespace")
    routes = (f"route add {route} via {NAMESERVER}" for route in ROUTES)
    ip(f"address add {HOST}/24 dev standin", "link set standin up", *routes)


if __name__ == "__main__":
    main([int(port) for port in sys.argv[1:]])
