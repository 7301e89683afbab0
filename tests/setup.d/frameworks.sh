#!/bin/bash
# With --fetch, installs the frameworks and E2B's command line for the slow tests that run them, and bootstraps the
# files of the image that stands in for theirs. Run as root.
set -euo pipefail

[ "${1:-}" = --fetch ] || exit 0
cache=${AENV_CACHE_DIR:-/var/cache/aenv}

install() {
    local folder=$cache/frameworks/$1
    shift
    [ "$(cat "$folder/installed" 2>/dev/null)" != "$*" ] || return 0
    /usr/bin/python3 -m venv --clear "$folder"
    "$folder/bin/pip" install --quiet --no-compile "$@"
    echo "$*" >"$folder/installed"
}

install swe swebench==5.0.2 mini-swe-agent==2.4.6 swe-rex==1.4.0 aiohttp
# What runs inside SWE-ReX's container.
install swe-rex-server swe-rex==1.4.0

tar=$cache/frameworks/image.tar
if [ ! -e "$tar" ]; then
    mmdebstrap --variant=essential --format=tar --dpkgopt='path-exclude=/usr/share/doc/*' \
        --include=git,patch,python3,python3-pytest bookworm "$tar.new" ${AENV_DEBIAN_MIRROR:+"$AENV_DEBIAN_MIRROR"}
    mv "$tar.new" "$tar"
fi

# Its other dependencies rule out a newer SDK, which pip would take very long to find.
install verifiers verifiers==0.4.0 e2b==2.56.0

npm install --prefix "$cache/frameworks/e2b-cli" --no-audit --no-fund --ignore-scripts --save-exact @e2b/cli@2.19.0
