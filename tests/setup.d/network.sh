#!/bin/bash
# Installs what the tests of the network and the proxy need. Run as root.
set -euo pipefail

missing=()
for tool in chromium:chromium ip:iproute2 iptables-legacy:iptables openssl:openssl; do
    command -v "${tool%:*}" >/dev/null || missing+=("${tool#*:}")
done
if [ ${#missing[@]} -gt 0 ]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -qq --no-install-recommends "${missing[@]}" >/dev/null
fi
