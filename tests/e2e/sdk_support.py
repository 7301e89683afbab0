"""What the tests of E2B's API share: a link that can fail, a tiny image, and programs run against a server."""

import contextlib
import hashlib
import io
import json
import os
import platform
import socket
import subprocess
import tarfile
import threading
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import pytest

BUSYBOX = Path("/bin/busybox")


def unique(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


def declare(server, text):
    """Applies a file of its own, so that it replaces nothing that another test declared."""
    file = server.folder / f"{unique('sdk')}.aenv.kdl"
    file.write_text(text)
    server.cli("apply", file)


def installed(program, by="tests/setup.d/sdks.sh"):
    if not program.exists():
        pytest.skip(f"{program} is missing: run {by}")
    return program


def run_against(server, *argv, cwd=None, **variables):
    """Runs a program that knows of the server only what `aenv env` says. Returns its output."""
    environment = {"PATH": os.environ["PATH"], **server.json("env"), **variables}
    done = subprocess.run(argv, env=environment, cwd=cwd, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Link:
    """A TCP relay to a server, which loses data when told to."""

    UNAVAILABLE = (
        b'HTTP/1.1 503 Unavailable\r\nConnection: close\r\nContent-Length: 26\r\n\r\n{"code":503,"message":"x"}'
    )

    def __init__(self, url, cut_every=None, answers_lost=0):
        """`cut_every` ends a connection, dropping what is in flight, once it has carried that many bytes back."""
        self.target = urlsplit(url).hostname, urlsplit(url).port
        self.cut_every, self.answers_lost, self.cuts = cut_every, answers_lost, 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._close(self.listener, *self.sockets)

    def cut(self):
        self._close(*self.sockets)

    @staticmethod
    def _close(*ends):
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self.listener.accept()[0], socket.create_connection(self.target)
                self.sockets += [client, server]
                for direction in (self._forth, self._back):
                    threading.Thread(target=direction, args=(client, server), daemon=True).start()

    def _forth(self, client, server):
        with contextlib.suppress(OSError):
            while data := client.recv(65536):
                server.sendall(data)
        self._close(client, server)

    def _back(self, client, server):
        carried = 0
        with contextlib.suppress(OSError):
            while data := server.recv(4096):
                carried += len(data)
                if self.answers_lost:
                    self.answers_lost -= 1
                    client.sendall(self.UNAVAILABLE)
                    break
                if self.cut_every and carried > self.cut_every:
                    self.cuts += 1
                    break
                client.sendall(data)
        self._close(client, server)


def busybox_image(folder: Path, applets=None, **config) -> Path:
    """Writes an OCI layout that holds a static busybox and nothing else: no bash, no libc and no /etc."""
    if applets is None:
        applets = set(subprocess.check_output([BUSYBOX, "--list"], text=True).split()) - {"busybox"}
    program = tarfile.TarInfo("bin/busybox")
    program.mode = 0o755
    entries = [(program, BUSYBOX.read_bytes())]
    for applet in sorted(applets):
        link = tarfile.TarInfo(f"bin/{applet}")
        link.type, link.linkname = tarfile.SYMTYPE, "busybox"
        entries.append((link, b""))
    scratch = tarfile.TarInfo("tmp")
    scratch.type, scratch.mode = tarfile.DIRTYPE, 0o1777
    return image_of(folder, [*entries, (scratch, b"")], **config)


def image_of(folder, entries, **config):
    """Writes an OCI layout of one layer, from pairs of a tar header and its content."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        for header, content in entries:
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return image_of_layer(folder, layer.getvalue(), **config)


def image_of_layer(folder, layer, **config):
    def blob(kind, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (folder / "blobs/sha256" / digest).write_bytes(data)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    (folder / "blobs/sha256").mkdir(parents=True)
    files = blob("layer.v1.tar", layer)
    settings = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [files["digest"]]},
    }
    manifest = {"schemaVersion": 2, "config": blob("config.v1+json", settings), "layers": [files]}
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", manifest)]}
    (folder / "index.json").write_text(json.dumps(index))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return folder


def frame(message):
    body = json.dumps(message).encode()
    return b"\0" + len(body).to_bytes(4, "big") + body


def frames(chunks):
    """The messages of a Connect stream, the closing one included."""
    buffer = b""
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= 5 and len(buffer) >= (end := 5 + int.from_bytes(buffer[1:5], "big")):
            yield json.loads(buffer[5:end])
            buffer = buffer[end:]
