"""The functions that write a file. They import their extras only when called."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from trustclip.agent.ppo import PPO
from trustclip.checkpoints.files import write_output
from trustclip.errors import UsageError, require_extra
from trustclip.explain.ranking import Ranking
from trustclip.runs.records.folder import STUDY
from trustclip.runs.records.paths import Anchored
from trustclip.runs.run import Run, agent_of
from trustclip.settings.config import MOST_EPISODES
from trustclip.settings.kinds import whole

PathName = str | PathLike[str]
_VIDEO_SUFFIXES = (".mp4", ".gif", ".webp")


def write_report(
    runs: PathName | Iterable[PathName], out: PathName | None = None, *, allow_import: bool = False
) -> Path:
    """Write one HTML page about runs, and give its path.

    Args:
        runs: one or several of: a `Run`, a run folder, a folder of seeds. Or one study.
        out: None is report.html in the first of them.
        allow_import: whether modules that the runs' files name may be imported.
    """
    require_extra("report", "The report", "matplotlib", "jinja2", "imageio")
    listed = [runs] if isinstance(runs, str | PathLike) else list(runs)
    if not listed:
        raise UsageError("name a run to report on")
    path = Anchored(Path(listed[0], "report.html") if out is None else out)
    if any(Path(each, STUDY).exists() for each in listed):
        if len(listed) > 1:
            raise UsageError("a study gets a page of its own: name only its folder")
        require_extra("tune", "The report on a study", "optuna")
        from trustclip.report.study import render_study

        page = render_study(Path(listed[0]))
    else:
        from trustclip.report.page import render_report

        page = render_report(listed, allow_import)
    write_output(Path(path), ".html", page.encode())
    return Path(path)


def write_saliency(ranking: Ranking, out: PathName) -> Path:
    """Draw which pixels mattered, in a few images that `agent.rank_features()` came across.

    `out` ends in .png. Gives its path.
    """
    if (path := Path(out)).suffix != ".png":
        raise UsageError(f"a saliency picture's name must end in .png, not {path}")
    if not ranking.moments:
        raise UsageError("a saliency picture needs an observation that holds an image")
    require_extra("report", "A saliency picture", "matplotlib")
    from trustclip.report.charts import png
    from trustclip.report.relevance import saliency

    write_output(path, ".png", png(saliency(ranking.moments)))
    return path


def write_video(
    run: PPO | Run | PathName,
    out: PathName,
    *,
    episodes: int = 1,
    seed: int = 0,
    max_episode_steps: int = 1000,
    allow_import: bool = False,
) -> Path:
    """Film greedy episodes of an agent, a `Run`, a run folder or a checkpoint.

    Args:
        out: its ending chooses the format: .mp4, .gif or .webp.

    Returns:
        The video's path.
    """
    path = Anchored(out)
    if (suffix := Path(path).suffix) not in _VIDEO_SUFFIXES:
        raise UsageError(f"a video's name must end in {' or '.join(_VIDEO_SUFFIXES)}, not {path}")
    first, step_limit = whole("seed", seed), whole("max_episode_steps", max_episode_steps, lowest=1)
    seeds = range(first, first + whole("episodes", episodes, 1, MOST_EPISODES))
    require_extra("video", "A video", "imageio", *["imageio_ffmpeg"] * (suffix == ".mp4"))
    from trustclip.report.video import film

    agent = run if isinstance(run, PPO) else agent_of(run, allow_import)
    video = film(agent, seeds, step_limit, suffix)
    write_output(Path(path), suffix, video)
    return Path(path)
