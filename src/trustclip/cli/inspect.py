"""The commands that read a run: `eval`, `explain`, `report`, `video` and `export`."""

import argparse
import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trustclip.agent.evaluation import Evaluation
from trustclip.agent.ppo import PPO
from trustclip.checkpoints.files import read_checkpoint
from trustclip.checkpoints.sb3.files import is_sb3_file
from trustclip.cli.parser import Parser
from trustclip.cli.settings import add_setting_flags, typed_settings
from trustclip.errors import printable, require_extra
from trustclip.explain.ranking import Ranking
from trustclip.formatting import format_number
from trustclip.nn import AlphaBeta, Epsilon, Gamma
from trustclip.report import write_report, write_saliency, write_video
from trustclip.runs.records.folder import one_run
from trustclip.runs.records.paths import Anchored
from trustclip.runs.records.progress import describe_info
from trustclip.runs.run import agent_of
from trustclip.settings.config import PPOConfig

_RULES = {"epsilon": Epsilon, "gamma": Gamma, "alpha-beta": AlphaBeta}


def _add_env_flags(parser: Parser) -> None:
    parser.add_argument("--env", help="play on this env id instead of the saved one")
    parser.add_no_vec_normalize()
    title = "settings (env_kwargs add to the saved ones; the bare flag clears those)"
    add_setting_flags(parser, title, ["env_kwargs", "info_keys", "fixed"])


def _add_group_flag(parser: Parser) -> None:
    parser.add_argument("--group", metavar="NAME", help="whose policy, in a game with several")


def _load(options: argparse.Namespace) -> PPO:
    path, settings = one_run(options.run), typed_settings(options)
    if settings.get("env_kwargs") and not is_sb3_file(path):
        saved = PPOConfig.from_stored(read_checkpoint(path)["config"])
        settings["env_kwargs"] = saved.env_kwargs | settings["env_kwargs"]
    return PPO.load(
        path,
        options.env,
        settings=settings,
        device="auto",
        allow_import=options.allow_import,
        vec_normalize=options.vec_normalize,
    )


def _add_episode_flags(parser: Parser, episodes: int | None, default: str = "%(default)s") -> None:
    parser.add_run()
    parser.add_argument(
        "--episodes", type=int, default=episodes, metavar="N", help=f"(default: {default})"
    )
    _add_env_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def eval_command(parser: Parser, arguments: Sequence[str]) -> None:
    _add_episode_flags(parser, episodes=100)
    parser.add_argument(
        "--stochastic", action="store_true", help="sample actions, not the likeliest"
    )
    parser.add_argument("--seed", type=int, help="of the episodes")
    parser.add_argument(
        "--max-episode-steps", type=int, metavar="N",
        help="cut longer episodes, and say so (default: only endless ones)",
    )  # fmt: skip
    parser.add_argument(
        "--opponent", default="auto", metavar="WHO",
        help="in a PettingZoo env: random, self, or another run (default: random in a contest)",
    )  # fmt: skip
    options = parser.parse_all(arguments)
    other_run = Anchored(options.opponent)
    agent = _load(options)
    result = agent.evaluate(
        options.episodes,
        deterministic=not options.stochastic,
        seed=options.seed,
        max_episode_steps=options.max_episode_steps,
        opponent=_opponent(agent, options, Path(other_run)),
    )
    if options.json:
        print(json.dumps(_as_json(result)))
        return
    score = f"{format_number(result.mean_return)} +/- {format_number(result.std_return)}"
    info = describe_info(result.rates | result.mean_info)
    print(f"mean return {score} {result.basis}{info}")
    # Against an opponent, the seats that the agent never has get no results.
    seats = {name: x for name, x in result.seats.items() if not math.isnan(x.mean_return)}
    groups = {name: x for name, x in result.groups.items() if not math.isnan(x)}
    for name, (wins, draws, losses, mean_return) in seats.items():
        record = f"{wins} wins, {draws} draws, {losses} losses, " if result.rates else ""
        print(f"as {printable(name)}: {record}mean return {format_number(mean_return)}")
    for name, mean_return in groups.items() if len(result.groups) > 1 else ():
        print(f"the group {printable(name)}: mean return {format_number(mean_return)}")


def _opponent(agent: PPO, options: argparse.Namespace, run: Path) -> Any:
    if (name := options.opponent) in ("auto", "random", "self"):
        return agent.core.opponent(name)
    return agent_of(run, options.allow_import)


def _figures(result: Evaluation | Ranking) -> dict[str, Any]:
    """The fields that its `repr` shows. The others hold arrays."""
    shown = [field.name for field in dataclasses.fields(result) if field.repr]
    return {name: getattr(result, name) for name in shown}


def _as_json(result: Evaluation) -> dict[str, Any]:
    info = {
        key: [value if math.isfinite(value) else None for value in values.tolist()]
        for key, values in result.info.items()
    }
    each = {"returns": result.returns.tolist(), "lengths": result.lengths.tolist(), "info": info}
    seats = {name: record._asdict() for name, record in result.seats.items() if any(record[:3])}
    figures = {name: None if math.isnan(x) else x for name, x in _figures(result).items()}
    if result.bad_episodes:
        figures["bad_episodes"] = result.bad_episodes
    if len(result.groups) > 1:
        figures["groups"] = {name: x for name, x in result.groups.items() if not math.isnan(x)}
    return figures | each | result.rates | ({"seats": seats} if seats else {})


def explain_command(parser: Parser, arguments: Sequence[str]) -> None:
    _add_episode_flags(parser, None, default="5, or more if they are short")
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
    parser.add_argument(
        "--measured-episodes", type=int, metavar="N",
        help="behind each lost return; 0 for none (default: about 5,000 steps' worth)",
    )  # fmt: skip
    parser.add_argument(
        "--saliency",
        type=Anchored,
        metavar="FILE.png",
        help="draw which pixels of an image mattered",
    )
    _add_group_flag(parser)
    options = parser.parse_all(arguments)
    ranking = _load(options).rank_features(
        options.episodes,
        options.target,
        part=options.part,
        rule=_RULES[options.rule]() if options.rule else None,
        feature_names=options.feature_names,
        top=options.top,
        measured_episodes=options.measured_episodes,
        group=options.group,
    )
    if options.json:
        lost = {name: loss._asdict() for name, loss in ranking.lost_return.items()}
        print(json.dumps(_figures(ranking) | {"lost_return": lost}))
    else:
        _print_ranking(ranking, options.top)
        if ranking.moments and not options.saliency:
            print("To see which pixels mattered, add --saliency FILE.png.")
    if options.saliency:
        write_saliency(ranking, options.saliency)


def _print_ranking(ranking: Ranking, top: int) -> None:
    print(f"{printable(ranking.target)}, by {ranking.method}, over {ranking.steps:,} steps")
    rows = [
        (f"{share:.1%}", printable(name), str(ranking.lost_return.get(name, "")))
        for name, share in list(ranking.shares.items())[:top]
    ]
    header = "relevance", "feature", "lost return" * bool(ranking.lost_return)
    rows = [header, *rows, (f"{ranking.bias_share:.1%}", "(biases: no feature's)", "")]
    width = max(len(name) for _, name, _ in rows)
    for share, name, lost in rows:
        print(f"{share:>9}  {name:{width}}  {lost}".rstrip())
    for sentence in ranking.legend():
        print(sentence)


def report_command(parser: Parser, arguments: Sequence[str]) -> None:
    parser.add_run("run folders, folders of seeds, or one study", nargs="+")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="(default: report.html in the first RUN)"
    )
    options = parser.parse_all(arguments)
    out = write_report(options.run, options.out, allow_import=options.allow_import)
    print(f"wrote {printable(out)}")


def video_command(parser: Parser, arguments: Sequence[str]) -> None:
    parser.add_run()
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help=".mp4, .gif or .webp (default: video.mp4 in RUN)"
    )
    parser.add_argument("--episodes", type=int, default=1, metavar="N", help="(default: 1)")
    parser.add_argument("--seed", type=int, default=0, help="of the first episode")
    parser.add_argument(
        "--max-episode-steps", type=int, default=1000, metavar="N", help="(default: %(default)s)"
    )
    _add_env_flags(parser)
    options = parser.parse_all(arguments)
    folder = options.run if options.run.is_dir() else options.run.parent
    path = Anchored(options.out or folder / "video.mp4")
    out = write_video(
        _load(options),
        path,
        episodes=options.episodes,
        seed=options.seed,
        max_episode_steps=options.max_episode_steps,
    )
    print(f"wrote {printable(out)}")


def export_command(parser: Parser, arguments: Sequence[str]) -> None:
    parser.add_run()
    parser.add_argument("--env", help="the env's id, for an SB3 .zip")
    parser.add_no_vec_normalize()
    parser.add_argument("--out", type=Anchored, metavar="FILE.onnx", required=True)
    parser.add_argument("--probabilities", action="store_true", help="also give probabilities")
    parser.add_argument("--values", action="store_true", help="also give the critic's values")
    _add_group_flag(parser)
    options = parser.parse_all(arguments)
    require_extra("onnx", "Export", "onnx", "onnxscript")  # say so before a load can fail
    import onnx

    _load(options).export(
        options.out, probabilities=options.probabilities, values=options.values, group=options.group
    )
    inputs = onnx.load_from_string(Path(options.out).read_bytes()).graph.input
    print(printable(f"wrote {options.out}: inputs {', '.join(each.name for each in inputs)}"))
