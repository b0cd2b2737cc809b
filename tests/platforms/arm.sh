#!/bin/sh
# `arm.sh ARGUMENTS` is `python ARGUMENTS` on Linux ARM64, emulated by QEMU, with this checkout.
# It needs Debian 12. The first call unpacks all else into ~/.cache/trustclip/arm, without root.
set -eu
platform=arm
. "$(dirname "$0")/common.sh"
system=$home/system
python=$system/usr/bin/python

# apt-get with lists of its own, for a machine that is ARM and has nothing installed.
arm_apt() {
    apt-get -qq -o Dir::State="$home/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$home/apt" \
        -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root "$@"
}

if [ ! -x "$python" ]; then (
    mkdir -p "$home/apt/lists/partial" "$home/apt/archives/partial"
    cd "$home/apt"
    apt-get -qq -o APT::Sandbox::User=root download qemu-user-static
    dpkg --fsys-tarfile qemu-user-static_*.deb | tar -x -C "$home" ./usr/bin/qemu-aarch64-static
    arm_apt update
    arm_apt install --yes --download-only --no-install-recommends python$version libgomp1 libstdc++6
    for package in archives/*.deb; do
        dpkg --extract "$package" "$system"
    done
    rm -r "$home/apt"
    # -0 names this script as sys.executable, so that Python's children are emulated as well.
    printf '#!/bin/sh\nexec "%s" -L "%s" -0 "$0" "%s" "$@"\n' \
        "$home/usr/bin/qemu-aarch64-static" "$system" "$python$version" >"$python"
    chmod +x "$python"
) >&2; fi
install_wheels "$system/usr/lib/python3/dist-packages" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64

# LLVM would take the processor from the host's /proc/cpuinfo. This one is a Graviton 2's.
export QEMU_CPU="${QEMU_CPU:-neoverse-n1}"
export NUMBA_CPU_NAME="${NUMBA_CPU_NAME:-neoverse-n1}" NUMBA_CPU_FEATURES="${NUMBA_CPU_FEATURES:-+neon}"
export NUMBA_CACHE_DIR="$home/compiled" PYTHONPYCACHEPREFIX="$home/bytecode"
export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$checkout/src"
# The host writes the same bytecode much sooner, if its Python has the same version.
python3 -m compileall -qq -x '/tests?/' "$system/usr/lib/python$version" "$system/usr/lib/python3" || true
exec "$python" "$@"
