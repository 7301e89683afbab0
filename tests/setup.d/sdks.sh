#!/bin/bash
# Installs the E2B SDKs that the tests run beside the current Python ones: Python's 2.45, and JavaScript's. Run as root.
# With --harbor it installs Harbor too, for the one slow test that runs it.
set -euo pipefail

cache=${AENV_CACHE_DIR:-/var/cache/aenv}
old_python=e2b==2.45.1
javascript=(e2b@2.62.1 eslint@9 @eslint/js@9)
harbor='harbor[e2b]==0.26.0'

# Each folder notes what it was made for, so that a second run does nothing.
is_current() { [ "$(cat "$1/installed" 2>/dev/null)" = "$2" ]; }

venv=$cache/sdk-2.45
if ! is_current "$venv" "$old_python"; then
    /usr/bin/python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --no-compile "$old_python"
    echo "$old_python" >"$venv/installed"
fi

if [ "${1:-}" = --harbor ] && ! is_current "$cache/harbor" "$harbor"; then
    rm -rf "$cache/harbor"
    # It needs a newer Python than Debian 12's.
    micromamba create --quiet --yes --prefix "$cache/harbor" --channel conda-forge python=3.12 pip
    "$cache/harbor/bin/python" -m pip install --quiet --no-compile --root-user-action=ignore "$harbor"
    echo "$harbor" >"$cache/harbor/installed"
fi

# On an older Node, npm would quietly install an older SDK.
is_recent() { "$1" -e 'const [a, b] = process.versions.node.split("."); process.exit(a > 22 || a == 22 && b >= 19 ? 0 : 1)'; }

folder=$cache/sdk-js
if ! is_current "$folder" "${javascript[*]}" || [ ! -x "$folder/node" ]; then
    if node=$(command -v node) && is_recent "$node"; then
        :
    elif command -v micromamba >/dev/null; then
        node=$cache/node/bin/node
        if [ ! -x "$node" ]; then
            rm -rf "$cache/node"
            micromamba create --quiet --yes --prefix "$cache/node" --channel conda-forge nodejs=22
        fi
    else
        echo "The JavaScript SDK's tests will be skipped: they need Node 22.19 or later, or micromamba to install it." >&2
        exit 0
    fi
    rm -rf "$folder"
    mkdir -p "$folder"
    ln -s "$node" "$folder/node"
    PATH=$(dirname "$node"):$PATH npm install --prefix "$folder" --no-audit --no-fund --ignore-scripts --save-exact "${javascript[@]}"
    echo "${javascript[*]}" >"$folder/installed"
fi
