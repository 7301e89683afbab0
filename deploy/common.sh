# shellcheck shell=bash
# Shared by the scripts that set up a checkout.

# Runs a command as root, keeping the caller's settings.
as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo --preserve-env env "PATH=$PATH" "$@"; fi
}

# Installs those of the named Debian packages that are missing.
apt_install() {
    local package missing=()
    for package in "$@"; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    if ! command -v apt-get >/dev/null; then
        echo "This host has no apt. Carrying on, in case it has what Debian calls ${missing[*]}." >&2
        return 0
    fi
    echo "Installing ${missing[*]}" >&2
    # One broken source fails an update, and may not be one that matters.
    as_root apt-get update -qq || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

install_build_tools() {
    apt_install build-essential pkg-config libext2fs-dev comerr-dev
}

install_package_tools() {
    apt_install binutils patchelf e2fsprogs nftables
}
