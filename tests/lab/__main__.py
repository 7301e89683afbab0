"""`python3 -m tests.lab prepare`, and `python3 -m tests.lab run -- COMMAND`."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from . import KERNELS, Lab, LabError, prepare


def _write(stream: str, data: bytes) -> None:
    target = sys.stdout if stream == "stdout" else sys.stderr
    target.buffer.write(data)
    target.buffer.flush()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m tests.lab", description="An emulated machine with KVM and ublk.")
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("prepare", help="install and download what the lab needs")
    run = verbs.add_parser("run", help="run a command in a fresh lab, in the current folder")
    run.add_argument("--kernel", choices=KERNELS, default="backports")
    run.add_argument("--timeout", type=float, default=900, metavar="SECONDS")
    run.add_argument("--memory", type=int, default=4096, metavar="MIB")
    run.add_argument("--share", type=Path, action="append", default=[], metavar="DIR", help="a folder to write to")
    run.add_argument("command", nargs="+")
    args = parser.parse_args()
    try:
        if args.verb == "prepare":
            prepare()
            return 0
        with Lab(kernel=args.kernel, memory_mib=args.memory, shares=args.share) as lab:
            return lab.start(shlex.join(args.command), on_output=_write).wait(args.timeout).code
    except (LabError, subprocess.SubprocessError) as error:
        print(f"lab: {error}", file=sys.stderr)
        return 125


if __name__ == "__main__":
    sys.exit(main())
