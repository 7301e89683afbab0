#!/bin/bash
# Installs what deploy/package needs. With --fetch, also gets what the slow tests of the image, Compose, a kubelet and the
# release workflow need. Run as root.
set -euo pipefail
# shellcheck source=deploy/common.sh
. "$(dirname "$0")/../../deploy/common.sh"

install_package_tools
[ "${1:-}" = --fetch ] || exit 0
folder=${AENV_CACHE_DIR:-/var/cache/aenv}/deployments
mkdir -p "$folder"
cd "$folder"

# It stands in for debian:bookworm-slim, and already has what the Dockerfile installs.
if [ ! -e debian.tar ]; then
    mmdebstrap --variant=apt --format=tar --dpkgopt='path-exclude=/usr/share/doc/*' \
        --include=ca-certificates,curl,debian-archive-keyring,kmod,mmdebstrap,tini,xz-utils \
        bookworm debian.new ${AENV_DEBIAN_MIRROR:+"$AENV_DEBIAN_MIRROR"}
    mv debian.new debian.tar
fi

if [ ! -e cni/usr/lib/cni/bridge ]; then
    apt-get -o APT::Sandbox::User=root download --quiet containernetworking-plugins
    dpkg --extract containernetworking-plugins_*.deb cni
    rm containernetworking-plugins_*.deb
fi

[ -x actionlint/bin/actionlint ] || micromamba create --quiet --yes --prefix "$folder/actionlint" --channel conda-forge actionlint
