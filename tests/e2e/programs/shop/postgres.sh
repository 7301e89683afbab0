#!/bin/sh
# As the usual image does: root readies the volume, and PostgreSQL runs as its own user.
set -e
mkdir -p /run/postgresql
chown postgres "$PGDATA" /run/postgresql
if [ ! -e "$PGDATA/PG_VERSION" ]; then
    setpriv --reuid postgres --regid postgres --init-groups initdb --no-sync --auth trust
    echo 'host all all all trust' >>"$PGDATA/pg_hba.conf"
fi
exec setpriv --reuid postgres --regid postgres --init-groups "$@"
