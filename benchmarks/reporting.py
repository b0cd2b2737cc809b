"""What the benchmarks share: Markdown tables, and writing them into docs/performance.md."""

import os
import platform
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "performance.md"


def benchmark_environment(**changes):
    """This process's environment, less settings that would halve BLAS's rate or slow each start."""
    hobbles = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if name not in hobbles} | changes


def machine():
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    vectors = "AVX-512" if "avx512f" in cpuinfo else "no AVX-512"
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()} "
        f"({vectors}), Python {platform.python_version()}"
    )


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish(section, text, write):
    """Print `text`. With `write`, also put it between the page's two `section` markers."""
    print(text)
    if write:
        marker = f"<!-- {section} -->"
        before, _, after = PAGE.read_text().split(marker)
        PAGE.write_text(f"{before}{marker}\n{text}\n{marker}{after}")
