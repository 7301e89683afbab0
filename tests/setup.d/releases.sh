#!/bin/bash
# With --fetch, builds each release that tests/e2e/homes/releases lists, for the slow tests of upgrades.
set -euo pipefail

[ "${1:-}" = --fetch ] || exit 0
cd "$(dirname "$0")/../.."
releases=${AENV_CACHE_DIR:-/var/cache/aenv}/releases

while read -r commit; do
    [ ! -x "$releases/aenv-$commit" ] || continue
    rm -rf "$releases/source"
    mkdir -p "$releases/source"
    git archive "$commit" | tar -xmC "$releases/source"
    (cd "$releases/source" && CARGO_TARGET_DIR=$releases/target cargo build --locked --workspace --bins)
    cp "$releases/target/debug/aenv" "$releases/aenv-$commit"
done <tests/e2e/homes/releases
rm -rf "$releases/source" "$releases/target"
