#!/bin/bash
# For the slow tests of upgrades. --fetch builds each release that tests/e2e/homes/releases lists, and --previous the
# commit before this one.
set -euo pipefail

cd "$(dirname "$0")/../.."
releases=${AENV_CACHE_DIR:-/var/cache/aenv}/releases

build() {
    rm -rf "$releases/source"
    mkdir -p "$releases/source"
    git archive "$1" | tar -xmC "$releases/source"
    (cd "$releases/source" && CARGO_TARGET_DIR=$releases/target cargo build --locked --workspace --bins)
    cp "$releases/target/debug/aenv" "$releases/aenv-$2"
}

case ${1:-} in
--fetch)
    while read -r commit; do
        [ -x "$releases/aenv-$commit" ] || build "$commit" "$commit"
    done <tests/e2e/homes/releases
    ;;
--previous) build HEAD~ previous ;;
esac
rm -rf "$releases/source" "$releases/target"
