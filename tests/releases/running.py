"""Runs the releases' own tests of the public interface against today's source.

python tests/releases/running.py [RELEASE] [pytest's arguments, with paths as in that release]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from unpacking import HERE, is_in_history, unpack

RELEASES = ("90d8afd", "422119d")


def run_tests(folder, *arguments, **options):
    """Runs pytest on an unpacked release, in a new process: its helpers share names with ours."""
    command = [sys.executable, "-m", "pytest", "-p", "selection", "-p", "no:cacheprovider"]
    environment = os.environ | {"PYTHONPATH": str(HERE)}
    return subprocess.run([*command, *arguments], cwd=folder, env=environment, **options)


def main(arguments):
    releases = [arguments.pop(0)] if arguments and arguments[0] in RELEASES else RELEASES
    failed = []
    for release in releases:
        if not is_in_history(release):
            sys.exit(f"{release} is not in this checkout's git history: use a full clone")
        print(f"The tests of {release}:", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            unpack(release, Path(folder))
            if run_tests(folder, *arguments).returncode:
                failed.append(release)
    if failed:
        sys.exit(f"Tests of {' and '.join(failed)} fail against today's source.")


if __name__ == "__main__":
    main(sys.argv[1:])
