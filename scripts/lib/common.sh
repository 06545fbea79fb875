# shellcheck shell=bash
# Shared by the scripts: paths, root and package installation.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# shellcheck disable=SC2034
target=${CARGO_TARGET_DIR:-$repo/target}
PATH=$PATH:/usr/sbin:/sbin

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs those of the named packages that are missing.
need_packages() {
    local package missing=()
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing+=("$package")
    done
    [ ${#missing[@]} = 0 ] && return
    echo "Installing ${missing[*]}" >&2
    # One unreachable third-party source must not stop the installation.
    as_root apt-get update -qq >&2 || true
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

need_build_packages() {
    need_packages build-essential pkg-config libclang-dev cryptsetup-bin
}

# Succeeds if this host can run both ublk and dm-crypt.
host_has_drivers() {
    as_root modprobe -qa ublk_drv dm_crypt 2>/dev/null && [ -e /dev/ublk-control ]
}
