"""A reload of the host's firewall. The host here is the tests' own network namespace."""

import socket

import pytest
from guests import small_guests
from harness import eventually
from programs.internet import HOST
from test_network import INTERNET, assert_reaches, stand_in_internet

KNOCK = """
import contextlib, socket, sys, time
with socket.socket(type=socket.SOCK_DGRAM) as udp:
    while True:
        with contextlib.suppress(OSError):
            udp.sendto(b"knock", (sys.argv[1], int(sys.argv[2])))
        print(flush=True)
        time.sleep(0.01)
"""


def test_the_host_is_never_open_while_its_firewall_is_reloaded(server):
    with stand_in_internet(server), small_guests(server) as guests, socket.socket(type=socket.SOCK_DGRAM) as service:
        service.bind((HOST, 0))
        service.setblocking(False)
        guest = guests.create()
        guest.start("knock", KNOCK, *service.getsockname())

        def knocks():
            return int(guest.sh("wc -l </tmp/knock.log"))

        before = eventually(knocks)
        # The second flush comes just after a repair, and so lasts for the whole time between two checks.
        for _ in range(2):
            server.host("nft flush ruleset")
            eventually(lambda: "masquerade" in server.host("nft list ruleset"))
        assert knocks() > before + 10
        with pytest.raises(BlockingIOError):
            service.recv(64)
        assert_reaches(guest, INTERNET, "after a reload")
