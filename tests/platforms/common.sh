# What arm.sh and windows.sh share. Each sets `platform` and then reads this file.

checkout=$(cd "$(dirname "$0")/../.." && pwd)
home=${XDG_CACHE_HOME:-$HOME/.cache}/trustclip/$platform
version=3.11
mkdir -p "$home"

# install_wheels FOLDER PIP_ARGUMENT...
# Fills FOLDER with the base install's and the tests' packages, again whenever that list changes.
install_wheels() {
    folder=$1
    shift
    wanted=$(python3 - "$checkout/pyproject.toml" <<'END'
import pathlib, sys, tomllib

project = tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["project"]
print(*project["dependencies"], "hypothesis", "pytest", sep="\n")
END
    )
    if [ "$wanted" != "$(cat "$folder/wanted.txt" 2>/dev/null)" ]; then
        rm -rf "$folder"
        echo "$wanted" | python3 -m pip install --quiet --no-compile --no-warn-conflicts \
            --only-binary :all: --python-version $version --target "$folder" -r /dev/stdin "$@" >&2
        echo "$wanted" >"$folder/wanted.txt"
    fi
}

# An emulator would take minutes to compile every import at every start.
unset PYTHONDONTWRITEBYTECODE
