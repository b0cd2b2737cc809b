#!/usr/bin/env bash
# `windows.sh ARGUMENTS` is `python ARGUMENTS` on Windows x86-64, under Wine, with this checkout.
# It needs Debian 12's wine64 and binutils, and micromamba. The first call puts all else into
# ~/.cache/trustclip/windows.
set -euo pipefail
platform=windows
. "$(dirname "$0")/common.sh"
wine=/usr/lib/wine/wine64
python=$home/wine/drive_c/python

if [ ! -x $wine ]; then
    echo "Wine is missing: run apt-get install --no-install-recommends wine wine64" >&2
    exit 1
fi
export WINEPREFIX="$home/wine" WINEDEBUG="${WINEDEBUG:--all}" LC_ALL=C.UTF-8
# NumPy needs Microsoft's own C library, which comes with conda's Python. The rest would open windows.
export WINEDLLOVERRIDES='ucrtbase=n,b;mscoree=;mshtml=;winedbg.exe='

if [ ! -e "$python/bcryptprimitives.dll" ]; then (
    $wine winecfg -v win10
    micromamba create --quiet --yes --root-prefix "$home/mamba" --prefix "$python" \
        --platform win-64 --override-channels --channel conda-forge python=$version
    # Wheels written in Rust ask for ProcessPrng. Wine 8 has that function only by an older name.
    echo 'EXPORTS ProcessPrng = advapi32.SystemFunction036' >"$home/bcryptprimitives.def"
    ld -m i386pep --shared --entry 0 "$home/bcryptprimitives.def" -o "$python/bcryptprimitives.dll"
) >&2; fi
# pip judges markers by the host, so it would leave out colorama, which pytest needs on Windows.
install_wheels "$python/Lib/site-packages" --platform win_amd64 colorama

export NUMBA_CACHE_DIR='C:\compiled' PYTHONPYCACHEPREFIX='C:\bytecode'
export PYTHONPATH="Z:$checkout/src" WINEPATH='C:\python;C:\python\Library\bin'
# Under Wine 8, Python cannot start if its output is a file.
$wine "$python/python.exe" "$@" 2>&1 | cat
