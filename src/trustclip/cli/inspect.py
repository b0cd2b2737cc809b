"""The commands that read a run: `eval`, `explain`, `report` and `export`."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path

from trustclip.agent.evaluation import DEFAULT_STEP_LIMIT
from trustclip.agent.ppo import PPO
from trustclip.cli.main import Parser
from trustclip.errors import UsageError, printable, require_extra
from trustclip.nn import AlphaBeta, Epsilon, Gamma
from trustclip.runs.folder import one_run

_RULES = {"epsilon": Epsilon, "gamma": Gamma, "alpha-beta": AlphaBeta}


def _load(path: Path, allow_import: bool, env: str | None = None) -> PPO:
    return PPO.load(one_run(path), env, device="auto", allow_import=allow_import)


def _add_episode_flags(parser: Parser, episodes: int) -> None:
    parser.add_run()
    parser.add_argument(
        "--episodes", type=int, default=episodes, metavar="N", help="(default: %(default)s)"
    )
    parser.add_argument("--env", help="play on this env id instead of the saved one")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def eval_command(parser: Parser, arguments: Sequence[str]) -> None:
    _add_episode_flags(parser, episodes=100)
    parser.add_argument(
        "--stochastic", action="store_true", help="sample actions, not the likeliest"
    )
    parser.add_argument("--seed", type=int, help="of the episodes")
    parser.add_argument(
        "--max-episode-steps", type=int, default=DEFAULT_STEP_LIMIT, metavar="N",
        help="cut longer episodes, and say so (default: %(default)s)",
    )  # fmt: skip
    options = parser.parse_all(arguments)
    result = _load(options.run, options.allow_import, options.env).evaluate(
        options.episodes,
        deterministic=not options.stochastic,
        seed=options.seed,
        max_episode_steps=options.max_episode_steps,
    )
    score = f"{result.mean_return:.2f} +/- {result.std_return:.2f}"
    text = f"mean return {score} over {result.episodes} episodes"
    print(json.dumps(dataclasses.asdict(result)) if options.json else text)


def explain_command(parser: Parser, arguments: Sequence[str]) -> None:
    from trustclip.explain.episodes import rank_features

    _add_episode_flags(parser, episodes=5)
    parser.add_argument(
        "--target", choices=["action", "value"], default="action", help="what to explain"
    )
    parser.add_argument(
        "--part", type=int, default=0, metavar="N", help="which entry of a compound action"
    )
    parser.add_argument(
        "--rule", choices=_RULES, help="of relevance propagation (default: epsilon)"
    )
    parser.add_argument(
        "--feature-names", nargs="+", metavar="NAME", help="one for each entry of the observation"
    )
    parser.add_argument(
        "--top", type=int, default=20, metavar="N", help="features to list (default: %(default)s)"
    )
    options = parser.parse_all(arguments)
    agent = _load(options.run, options.allow_import, options.env)
    rule = _RULES[options.rule]() if options.rule else None
    ranking = rank_features(
        agent, options.episodes, options.target, options.part, rule, options.feature_names
    )
    if options.json:
        print(json.dumps(dataclasses.asdict(ranking)))
        return
    print(f"{ranking.target}, by {ranking.method}, over {ranking.steps:,} steps")
    for name, share in list(ranking.shares.items())[: options.top]:
        print(f"{share:7.1%}  {printable(name)}")
    print(f"{ranking.bias_share:7.1%}  (biases: no feature's)")


def report_command(parser: Parser, arguments: Sequence[str]) -> None:
    parser.add_run("run folders, or folders of seeds", nargs="+")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="(default: report.html in the first RUN)"
    )
    options = parser.parse_all(arguments)
    require_extra("report", "The report", "matplotlib", "jinja2", "imageio")
    from trustclip.report.page import render_report

    # Frames are only drawn into memory; without these, pygame complains where there is no screen.
    for name in "SDL_VIDEODRIVER", "SDL_AUDIODRIVER":
        os.environ.setdefault(name, "dummy")
    page, out = (
        render_report(options.run, options.allow_import),
        options.out or options.run[0] / "report.html",
    )
    _output(out, ".html").write_text(page, encoding="utf-8")
    print(f"wrote {out}")


def export_command(parser: Parser, arguments: Sequence[str]) -> None:
    parser.add_run()
    parser.add_argument("--out", type=Path, metavar="FILE.onnx", required=True)
    options = parser.parse_all(arguments)
    require_extra("onnx", "Export", "onnx", "onnxscript")
    from trustclip.export.model import to_onnx

    model = to_onnx(_load(options.run, options.allow_import))
    _output(options.out, ".onnx").write_bytes(model.SerializeToString())
    print(f"wrote {options.out}: inputs {', '.join(each.name for each in model.graph.input)}")


def _output(path: Path, suffix: str) -> Path:
    if path.exists() and path.suffix != suffix:
        raise UsageError(f"{path} exists and is not a {suffix} file, so it is left alone")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
