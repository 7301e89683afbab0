#!/bin/sh
# The account that E2B's SDKs expect, which may install packages.
set -e
useradd --create-home --user-group --shell /bin/bash user
printf '%s\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 0440 /etc/sudoers.d/user
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED
chmod -R a+rwX /usr/local
