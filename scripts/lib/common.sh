# shellcheck shell=bash
# Shared by the scripts: paths, root, package installation and building for Arm.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# shellcheck disable=SC2034
target=${CARGO_TARGET_DIR:-$repo/target}
PATH=$PATH:/usr/sbin:/sbin
host_architecture=$(dpkg --print-architecture)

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

# bootstrap_debian DIR OPTION...: runs mmdebstrap for trixie and its backports, from this host's mirror.
bootstrap_debian() {
    local mirror
    need_packages mmdebstrap debian-archive-keyring
    # shellcheck disable=SC2016 # $(REPO_URI) is apt's own syntax.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -nE '/^https?:/p' | sed -n 1p)
    mirror=${mirror:-http://deb.debian.org/debian}
    as_root mmdebstrap --quiet --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' "${@:2}" \
        trixie "$1" "deb $mirror trixie main" "deb $mirror trixie-backports main"
}

# Points cargo at a Debian architecture: this host's, or arm64 from any host. Sets `release` to the
# folder of its programs, `binutils` to the prefix of its tools, and `emulator` to what runs them.
# shellcheck disable=SC2034
build_for() {
    need_build_packages
    release=$target/release binutils='' emulator=()
    [ "$1" != "$host_architecture" ] || return 0
    [ "$1" = arm64 ] || die "cannot build for $1 here; choose arm64 or this host's $host_architecture"
    need_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
    export CARGO_BUILD_TARGET=aarch64-unknown-linux-gnu QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    [ -d "$(rustc --print target-libdir --target $CARGO_BUILD_TARGET)" ] ||
        rustup target add $CARGO_BUILD_TARGET >&2
    release=$target/$CARGO_BUILD_TARGET/release binutils=aarch64-linux-gnu- emulator=(qemu-aarch64)
}

# Succeeds if this host can run both ublk and dm-crypt.
host_has_drivers() {
    as_root modprobe -qa ublk_drv dm_crypt 2>/dev/null && [ -e /dev/ublk-control ]
}

# retry_for SECONDS COMMAND...: runs it quietly until it succeeds, and aloud when time is up.
retry_for() {
    local end=$((SECONDS + $1))
    until "${@:2}" >/dev/null 2>&1; do
        [ $SECONDS -lt $end ] || { "${@:2}" && break; } || die "timed out: ${*:2}"
        sleep 0.5
    done
}
