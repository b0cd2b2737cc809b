"""`trustclip train` and `trustclip resume`."""

from collections.abc import Sequence
from pathlib import Path

from trustclip.cli.parser import Parser
from trustclip.cli.settings import add_config_flags, add_setting_flags, parse_seeds, typed_settings
from trustclip.runs.run import Run, train
from trustclip.settings.run_config import RunConfig
from trustclip.settings.traits import Trait


def _add_parallel_flags(parser: Parser) -> None:
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="seeds at a time (default: one a core)"
    )
    parser.add_argument(
        "--backend", choices=["loky", "ray"], help="where seeds run (default: loky, this machine)"
    )


def train_command(parser: Parser, arguments: Sequence[str]) -> None:
    parser.usage = "%(prog)s ENV [--steps N] [--seed S] [--out RUN] [--config FILE] [settings]"
    parser.add_argument(
        "env", metavar="ENV", nargs="?", help="a Gymnasium id, or module:Id to import it first"
    )
    parser.add_argument(
        "--out", type=Path, metavar="RUN", help="the run folder (default: runs/ENV-N)"
    )
    parser.add_argument(
        "--from", dest="start_from", type=Path, metavar="RUN",
        help="start from the weights and settings of a run or checkpoint; ENV defaults to its env",
    )  # fmt: skip
    parser.add_no_vec_normalize()
    add_config_flags(parser)
    parser.add_argument("--seeds", metavar="0-9", help="train each of these seeds, in parallel")
    _add_parallel_flags(parser)
    title = "settings (defaults apply where neither preset nor file has one)"
    add_setting_flags(parser, title, defaults=True)
    options = parser.parse_all(arguments)
    if options.env is None and options.start_from is None:
        parser.error("the following arguments are required: ENV")
    train(
        options.env,
        options.config,
        out=options.out,
        start_from=options.start_from,
        vec_normalize=options.vec_normalize,
        preset=options.preset,
        section=options.section,
        seeds=None if options.seeds is None else parse_seeds(options.seeds),
        jobs=options.jobs,
        backend=options.backend,
        allow_import=options.allow_import,
        **typed_settings(options),
    )


def resume_command(parser: Parser, arguments: Sequence[str]) -> None:
    parser.add_run("a run folder, or a folder of seeds")
    _add_parallel_flags(parser)
    parser.add_argument(
        "--no-callback", action="store_true", help="go on without the Callback that the run had"
    )
    title = "settings that may change (--steps is a new total, and schedules stretch to it)"
    add_setting_flags(parser, title, RunConfig.names_with(Trait.MID_RUN))
    options = parser.parse_all(arguments)
    Run(options.run, allow_import=options.allow_import).resume(
        callback=[] if options.no_callback else None,
        jobs=options.jobs,
        backend=options.backend,
        **typed_settings(options),
    )
