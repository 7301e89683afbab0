#!/bin/bash
# With --fetch, bootstraps the files of PostgreSQL, Redis and their clients, from which a slow test makes its images.
set -euo pipefail

[ "${1:-}" = --fetch ] || exit 0
tar=${AENV_CACHE_DIR:-/var/cache/aenv}/real-services.tar

mmdebstrap --variant=apt --format=tar --dpkgopt='path-exclude=/usr/share/doc/*' \
    --include=postgresql,redis-server,python3-psycopg2,python3-redis bookworm "$tar.new" ${AENV_DEBIAN_MIRROR:+"$AENV_DEBIAN_MIRROR"}
mv "$tar.new" "$tar"
