#!/bin/bash
# Builds CRIU without aenv's changes, which must restore every snapshot too and is the benchmark's floor. Run as root.
set -euo pipefail

target=${AENV_CACHE_DIR:-/var/cache/aenv}/bin/criu-stock
[ ! -x "$target" ] || exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial parts source
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(LABEL) $(REPO_URI)' | awk '$1 == "Debian" && !seen++ { print $2 }')
echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" >sources.list
apt=(apt-get -qq -oAPT::Sandbox::User=root -oAcquire::Retries=3 "-oDir::Cache=$work" "-oDir::State::Lists=$work/lists")
apt+=("-oDir::Etc::SourceList=$work/sources.list" "-oDir::Etc::SourceParts=$work/parts")
"${apt[@]}" update --error-on=any
"${apt[@]}" source --download-only --tar-only criu
tar --strip-components=1 -C source -xf criu_*.orig.tar.??
make -C source "-j$(nproc)" WERROR=0 NO_GNUTLS=1 criu >log 2>&1 || { tail log >&2 && exit 1; }
install --strip source/criu/criu "$target"
