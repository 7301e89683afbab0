"""Limits on each sandbox's disk and network. However slow the host is, a sandbox cannot have moved more than it may."""

import contextlib
import socketserver
import time

import pytest
from image_proxy import serving
from sdk_support import busybox_image

MIB = 1 << 20
FOR_THREE_SECONDS = {
    "write": "timeout 3 dd if=/dev/zero of=/out bs=1M count=64 oflag=direct 2>/dev/null; wc -c </out",
    "read": "timeout 3 sh -c 'while dd if=/out bs=1M count=1 iflag=direct 2>/dev/null; do :; done' | wc -c",
    "receive": "(echo get; sleep 3) | timeout 3 nc 192.0.0.1 {port} | wc -c",
    "send": "(echo put; timeout 3 cat /dev/zero) | timeout 4 nc 192.0.0.1 {port}; true",
}


class Endless(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            if self.rfile.readline() == b"get\n":
                while True:
                    self.wfile.write(bytes(MIB))
            while piece := self.rfile.read1(MIB):
                self.server.received += len(piece)


@pytest.mark.quick
def test_a_sandbox_moves_no_more_than_its_bandwidth_until_the_limit_is_lifted(new_server, tmp_path):
    server = new_server(disk_bandwidth="1MiB", network_bandwidth="1MiB/s")
    peer = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Endless)
    peer.daemon_threads, port = True, peer.server_address[1]

    def over_allowance(way):
        """What it moved, as a share of the most that the limit allows in that time."""
        peer.received, began = 0, time.monotonic()
        moved = int(server.sh(sandbox, "set +e; " + FOR_THREE_SECONDS[way].format(port=port)) or peer.received)
        # A second is saved up, and one write may be done and not yet answered.
        return moved / MIB / (time.monotonic() - began + 2)

    with serving(peer):
        image = busybox_image(tmp_path / "image")
        server.apply(f'template "box" {{ from image="oci:{image}"; network {{ host-port {port}; }}; }}')
        (sandbox,) = server.fork("box")
        limited = {way: over_allowance(way) for way in FOR_THREE_SECONDS}
        assert all(0 < share <= 1 for share in limited.values()), limited

        server.kill()
        del server.settings["disk_bandwidth"], server.settings["network_bandwidth"]
        server.start()
        free = {way: over_allowance(way) for way in ("read", "receive")}
        assert all(share > 1 for share in free.values()), free
