#!/bin/bash
# Installs what the image tests run against: a registry, Docker's engine, independent OCI tools and an S3 server. Run as root.
set -euo pipefail

cache=${AENV_CACHE_DIR:-/var/cache/aenv}

missing=()
for package in umoci skopeo busybox-static libdevmapper1.02.1 libseccomp2 libcap2-bin openssl curl procps; do
    [ "$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
if [ ${#missing[@]} -gt 0 ]; then
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install --quiet --yes --no-install-recommends "${missing[@]}"
fi

# The daemons are unpacked, not installed, so that none starts as a service or touches the firewall.
daemons=$cache/image-daemons
if [ ! -e "$daemons/unpacked" ]; then
    rm -rf "$daemons"
    mkdir -p "$daemons/packages"
    (cd "$daemons/packages" && apt-get -o APT::Sandbox::User=root download --quiet docker-registry docker.io containerd runc tini)
    for package in "$daemons"/packages/*.deb; do dpkg --extract "$package" "$daemons"; done
    rm -r "$daemons/packages"
    touch "$daemons/unpacked"
fi

if [ ! -x "$cache/s3/bin/minio" ]; then
    if command -v micromamba >/dev/null; then
        rm -rf "$cache/s3"
        micromamba create --quiet --yes --prefix "$cache/s3" --channel conda-forge minio-server
    else
        echo "The S3 tests will be skipped: they need micromamba to install an S3 server." >&2
    fi
fi
