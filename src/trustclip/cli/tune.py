"""`trustclip tune`."""

import inspect
from collections.abc import Sequence
from pathlib import Path

from trustclip.cli.parser import Parser
from trustclip.cli.settings import add_config_flags, add_setting_flags, typed_settings
from trustclip.tuning.search import SETTINGS, tune

_COUNTS = {
    "trials": "how many the study is to have in all",
    "finalists": "how many of the best trials are trained again",
    "final_seeds": "new seeds for each finalist, which choose the winner",
    "test_seeds": "further seeds, which measure the winner",
}


def tune_command(parser: Parser, arguments: Sequence[str]) -> None:
    parser.usage = "%(prog)s ENV [--steps N] [--trials N] [--out DIR] [--space FILE] [settings]"
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, or module:Id")
    parser.add_argument(
        "--out", type=Path, metavar="DIR",
        help="the study's folder; name it again to carry on (default: runs/ENV-study-N)",
    )  # fmt: skip
    parser.add_argument(
        "--space", type=Path, metavar="FILE", help="YAML changes to the default search space"
    )
    for name, about in _COUNTS.items():
        default = inspect.signature(tune).parameters[name].default
        flag, about = "--" + name.replace("_", "-"), f"{about} (default: {default})"
        parser.add_argument(flag, type=int, default=default, metavar="N", help=about)
    parser.add_argument("--no-prune", action="store_true", help="train every trial to its end")
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="runs at a time (default: one a core)"
    )
    add_config_flags(parser)
    add_setting_flags(parser, "settings (one that is given here is held fixed)", SETTINGS)
    options = parser.parse_all(arguments)
    tune(
        options.env,
        options.config,
        out=options.out,
        space=options.space,
        prune=not options.no_prune,
        jobs=options.jobs,
        preset=options.preset,
        section=options.section,
        allow_import=options.allow_import,
        **{name: getattr(options, name) for name in _COUNTS},
        **typed_settings(options),
    )
