#!/bin/bash
# Installs the libraries that the dashboard has copies of, with their types, and the tools that check its JavaScript.
set -euo pipefail
cd "$(dirname "$0")/../.."

cache=${AENV_CACHE_DIR:-/var/cache/aenv}
folder=$cache/dashboard
wanted=engine/api/dashboard/package.json
if cmp -s $wanted "$folder/installed"; then
    exit 0
fi

# It finds or installs Node.
bash tests/setup.d/sdks.sh
[ -x "$cache/sdk-js/node" ] || exit 0
rm -rf "$folder"
mkdir -p "$folder"
cp $wanted "$folder"
PATH=$(dirname "$(readlink "$cache/sdk-js/node")"):$PATH npm install --prefix "$folder" --no-audit --no-fund --ignore-scripts
cp $wanted "$folder/installed"
