#!/bin/bash
# With --fetch, makes the image with PostgreSQL, a JVM, Go and Chromium that some slow tests need. It takes minutes.
set -euo pipefail

[ "${1:-}" = --fetch ] || exit 0
cd "$(dirname "$0")/../.."
export AENV_CACHE_DIR=${AENV_CACHE_DIR:-/var/cache/aenv}
file=tests/e2e/programs/real/real.aenv.kdl

"${AENV_BIN:-target/debug/aenv}" setup --prefetch "$file"
cp "$file" "$AENV_CACHE_DIR/real-programs.fetched"
