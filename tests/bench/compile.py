"""Unpacking and compiling a source tree in a container sandbox, beside the same on a Debian 12 host.

aenv setup --prefetch tests/bench/compile.aenv.kdl
AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/compile.py
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "e2e"))

from direct import Direct  # noqa: E402
from harness import Server  # noqa: E402

ROUNDS = 5
WORK = "cd $(mktemp -d -p {0}); tar xzf {0}/tree.tar.gz; make -sj2 -C tree"
MAKEFILE = "library.a: $(patsubst %.c,%.o,$(wildcard */*.c))\n\tar rcs $@ $^\n"


def write_tree(tree: Path) -> None:
    """100 sources, and 2,000 headers that they include."""
    for module in range(100):
        folder = tree / f"module{module}"
        folder.mkdir(parents=True)
        source = "#include <stdio.h>\n#include <stdlib.h>\n"
        for part in range(20):
            (folder / f"{part}.h").write_text(f"int f{module}_{part}(int);\n")
            source += f'#include "{part}.h"\nint f{module}_{part}(int n) {{ return printf("%d", abs(n) * {part}); }}\n'
        (folder / "module.c").write_text(source)
    (tree / "Makefile").write_text(MAKEFILE)


def seconds(work: Callable[[], object]) -> float:
    started = time.monotonic()
    work()
    return time.monotonic() - started


def main() -> None:
    server = Server()
    try:
        server.start().cli("apply", HERE / "compile.aenv.kdl")
        write_tree(server.folder / "tree")
        server.host(f"cd {server.folder}; tar czf tree.tar.gz tree")
        api, (sandbox,) = Direct(server), server.fork("compiler")
        server.cli("cp", server.folder / "tree.tar.gz", f"{sandbox}:/tmp")
        inside, outside = lambda: api.run(sandbox, WORK.format("/tmp")), lambda: server.host(WORK.format(server.folder))
        pairs = [(seconds(inside), seconds(outside)) for _ in range(ROUNDS + 1)][1:]
    finally:
        server.close()
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"sandbox {ours:.2f} s, host {theirs:.2f} s, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
