"""From a host with nothing but BusyBox and glibc to the first forks: install, `setup`, pull, build, start and fork.

AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/install.py

The release and the registry are on loopback, so the network's share is left out. `--files` gives the image's files as a
tar archive; without it the image is BusyBox. Each round has a new root, and so an empty cache and home.
"""

import argparse
import contextlib
import itertools
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

import image_services  # noqa: E402
from bare_host import BareHost, install_command, published  # noqa: E402
from image_tools import Layout  # noqa: E402
from shipped import FILE, make_packages, tarball  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--files", type=Path)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(4)]
        packages = make_packages(folders[0])
        registry = stack.enter_context(image_services.registry(folders[1], folders[1] / "storage"))
        layout, tag = Layout(folders[2]), "busybox"
        if options.files:
            tag = "files"
            layout.add("scratch", tag, Path(shutil.copy(options.files, folders[2])))
        image = layout.push(tag, registry, "--dest-compress")
        steps = {
            "download and install": install_command(stack.enter_context(published(packages))),
            "setup": "aenv setup",
            "pull and build": "aenv apply keeper.aenv.kdl",
            "start and fork 8": "aenv fork $(aenv start --detach keeper) --count 8 -- sh -c 'kill -0 $(cat /pid)'",
        }
        clock = "cut -d' ' -f1 /proc/uptime\n"
        rounds = []
        for number in range(options.rounds):
            host = BareHost(folders[3] / str(number))
            (host.root / "keeper.aenv.kdl").write_text(FILE % image)
            done = host.run(clock + "".join(f"{step} >&2\n{clock}" for step in steps.values()))
            assert done.returncode == 0, done.stderr
            rounds.append([end - start for start, end in itertools.pairwise(map(float, done.stdout.split()))])
            shutil.rmtree(host.root)
        print(f"a tarball of {tarball(packages).stat().st_size / 1e6:.0f} MB; medians of {options.rounds}")
        for name, times in zip([*steps, "in all"], [*zip(*rounds, strict=True), map(sum, rounds)], strict=True):
            print(f"{name:22} {statistics.median(times):6.1f} s")


if __name__ == "__main__":
    main()
