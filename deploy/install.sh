#!/bin/sh
# Downloads a release of aenv, checks it against its checksum and installs it: `sh install.sh [PREFIX]`.
# AENV_RELEASE_URL names another folder of the release's files, such as a mirror.
set -eu

fail() {
    echo "$1" >&2
    exit 1
}

download() {
    if command -v curl >/dev/null; then
        curl --fail --silent --show-error --location --retry 3 --output "$work/$1" "$release/$1"
    elif command -v wget >/dev/null; then
        wget -q -O "$work/$1" "$release/$1"
    else
        fail "This needs curl or wget."
    fi || fail "Cannot download $release/$1."
}

# All is in a function, so that a download of this script that is cut short does nothing.
main() {
    # deploy/package fills this in.
    published=''
    release=${AENV_RELEASE_URL:-$published}
    release=${release%/}
    [ -n "$release" ] || fail "Set AENV_RELEASE_URL to the folder that has a release's files."
    [ "$(uname -s)" = Linux ] || fail "aenv runs on Linux, and this is $(uname -s)."
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT

    download SHA256SUMS
    entry=$(grep -E -m1 "^[0-9a-f]{64}  aenv-[0-9A-Za-z.+-]+-$(uname -m)-linux\.tar\.gz$" "$work/SHA256SUMS") ||
        fail "$release has no tarball for $(uname -m)."
    tarball=${entry##* }
    download "$tarball"
    [ "$(cd "$work" && sha256sum "$tarball")" = "$entry" ] ||
        fail "$tarball does not match its checksum, so nothing was installed: try again, or another mirror."
    tar -xzf "$work/$tarball" -C "$work"
    sh "$work/${tarball%.tar.gz}/install" "$@"
}

main "$@"
