#!/bin/bash
# Fetches the projects and the image of examples/evaluate. Run as root.
set -euo pipefail
cd "$(dirname "$0")/../.."

cache=${AENV_CACHE_DIR:-/var/cache/aenv}
mkdir -p "$cache/evaluate"
cp -r examples/evaluate/. "$cache/evaluate"
"$cache/venv/bin/python" "$cache/evaluate/prepare.py"
"${AENV_BIN:-target/debug/aenv}" setup --prefetch "$cache/evaluate/evaluate.aenv.kdl"
