#!/bin/bash
# Installs what the cluster tests run against: PostgreSQL, Kubernetes's API server and Docker Compose. Run as root.
set -euo pipefail
# shellcheck source=deploy/common.sh
. "$(dirname "$0")/../../deploy/common.sh"

cache=${AENV_CACHE_DIR:-/var/cache/aenv}

# It is unpacked, not installed, so that no service starts.
postgres=$cache/postgres
if [ ! -e "$postgres/unpacked" ]; then
    apt_install libpq5 libxml2 libxslt1.1 openssl
    server=$(apt-cache depends postgresql | sed -n 's/^ *Depends: \(postgresql-[0-9]*\)$/\1/p')
    rm -rf "$postgres"
    mkdir -p "$postgres/packages"
    (cd "$postgres/packages" && apt-get -o APT::Sandbox::User=root download --quiet "$server" "${server/-/-client-}")
    for package in "$postgres"/packages/*.deb; do dpkg --extract "$package" "$postgres"; done
    rm -r "$postgres/packages"
    ln -s "usr/lib/postgresql/${server#*-}/bin" "$postgres/bin"
    touch "$postgres/unpacked"
fi

if [ ! -x "$cache/kubernetes/bin/kube-apiserver" ]; then
    if command -v micromamba >/dev/null; then
        rm -rf "$cache/kubernetes"
        micromamba create --quiet --yes --prefix "$cache/kubernetes" --channel conda-forge \
            kubernetes-server kubernetes-client etcd docker-compose
    else
        echo "The Kubernetes and Compose tests will be skipped: they need micromamba to install their programs." >&2
    fi
fi
