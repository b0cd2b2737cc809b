"""The report, in a real browser."""

import os
import re
import shutil

import imageio.v3 as imageio
import numpy as np
import pytest
from PIL import Image
from processes import output_of
from toy_envs import Counter, Paid
from toy_games import Nim

import trustclip as tc
from trustclip.cli import main
from trustclip.report import charts, write_report, write_video
from trustclip.report.charts import spread_over_seeds
from trustclip.report.runs import Group, LoggedRun, load_groups
from trustclip.settings.run_config import RunConfig

HOSTILE = ["<script>document.title='run'</script>", r"$\frac{$", "a & b", '"><img src=x>']


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    settings = {
        "<b>one": ["--seed", "0"],
        "two": ["--seed", "1"],
        "hasty": ["--learning-rate", "0.1"],
    }
    for name, flags in settings.items():
        brief = ["--steps", "3000", "--eval-episodes", "2", "--feature-names", *HOSTILE]
        main.run(["train", "CartPole-v1", *brief, *flags, "--out", str(root / name)])
    return [root / name for name in settings]


def test_the_page_in_chromium(runs, tmp_path):
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    page, picture = tmp_path / "report.html", tmp_path / "page.png"
    main.run(["report", *map(str, runs), "--out", str(page)])
    sources = re.findall(r'(?:src|href)="([^"]{0,15})', page.read_text())
    assert sources.count("data:image/webp") == 2
    assert set(sources) == {"data:image/webp", "data:image/png;"}

    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    flags += ["--window-size=1100,1300", f"--screenshot={picture}", "--dump-dom"]
    document = output_of(chromium, *flags, page.as_uri())
    assert "<script" not in document
    assert '<img src="x' not in document
    assert "&lt;script&gt;document.title" in document
    assert "&lt;b&gt;one" in document
    pixels = np.asarray(Image.open(picture).convert("RGB"))[560:900]  # the learning chart
    for line_colour in (0x1F, 0x6F, 0xB2), (0xD9, 0x5F, 0x02):
        assert (np.abs(pixels - np.array(line_colour)).sum(axis=2) < 60).sum() > 200


def test_runs_that_differ_only_in_seed_are_one_group(runs):
    assert [len(group.runs) for group in load_groups(runs)] == [2, 1]


def test_the_page_has_the_lines_that_ended_the_seeds(tmp_path, capsys):
    wild = {"preset": False, "learning_rate": 0.3, "seeds": range(2), "jobs": 1}
    run = tc.train("trustclip/CartPole-v1", steps=8192, out=tmp_path, **wild)
    starts = "on the same episodes", "verdict for", "advice for 2 of 2 seeds"
    printed = [line for line in capsys.readouterr().out.splitlines() if line.startswith(starts)]
    page = write_report(run).read_text()
    assert all(any(line.startswith(start) for line in printed) for start in starts)
    assert [page.count(line[1:]) for line in printed] == [1] * len(printed)


def test_a_run_in_progress_and_an_env_that_cannot_render(tmp_path):
    main.run(
        ["train", "toy_envs:Counter-v0", "--n-steps", "2", "--steps", "2", "--out", str(tmp_path)]
    )
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("2,4,1,0.")
    for flags, note in ([], "asks to import toy_envs"), (["--allow-import"], "gives no frames"):
        main.run(["report", str(tmp_path), *flags])
        assert note in (tmp_path / "report.html").read_text()


def logged(**columns):
    return LoggedRun(
        None,
        "run",
        RunConfig(),
        {name: np.array(values, float) for name, values in columns.items()},
        first_config=RunConfig(),
        changes={},
    )


def test_the_median_and_spread_follow_runs_of_unequal_length():
    runs = [
        logged(steps=range(1, len(y) + 1), y=y)
        for y in ([np.nan, 1, 5], [np.nan, 2], [np.nan, 9, 7])
    ]
    steps, spread = spread_over_seeds(Group("group", runs, {}), "y")
    assert (steps.tolist(), spread.T.tolist()) == ([2, 3], [[1, 2, 9], [5, 6, 7]])


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    out = tmp_path_factory.mktemp("solved")
    return tc.train("trustclip/CartPole-v1", eval_every=25_000, out=out)


def test_the_command_and_the_report_give_the_same_figures(solved, capsys):
    main.run(["explain", str(solved.folder)])
    printed = re.findall(r"([\d.]+%)  ((?:cart|pole)[a-z ]+?)  +(.*)", capsys.readouterr().out)
    page = write_report(solved.folder).read_text()
    shown = re.findall(r"<td>([a-z ]+)</td><td>([\d.]+%)</td><td>(.*)</td>", page)
    assert shown == [(name, share, lost) for share, name, lost in printed]
    assert len(shown) == 4


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each chart, as it is drawn."""
    found = []
    monkeypatch.setattr(charts, "inline", lambda figure: found.append(figure.axes[0]))
    return found


def test_the_learning_chart_has_the_evaluations(solved, drawn):
    charts.curves(load_groups([solved]), "mean_return", "return", "eval_return")
    evaluated = np.isfinite(solved.metrics["eval_return"])
    expected = [solved.metrics[name][evaluated] for name in ("steps", "eval_return")]
    np.testing.assert_array_equal(drawn[0].lines[1].get_data(), expected)
    assert evaluated.sum() == 4


@pytest.mark.parametrize(("start", "is_linear"), [(-5e7, False), (-1e5, True)])
def test_the_ends_of_the_curves_can_be_told_apart_however_low_they_began(drawn, start, is_linear):
    runs = [logged(steps=[1, 2], mean_return=[start, end]) for end in (-69_510, -75_000)]
    charts.curves([Group("", [run], {}) for run in runs], "mean_return", "return")
    (axes,) = drawn
    axes.figure.draw_without_rendering()
    lowest, worse, better = axes.transData.transform([(0, start), (0, -75e3), (0, -69_510)])[:, 1]
    assert better - worse > 20  # pixels
    assert axes.bbox.y0 < lowest < better < axes.bbox.y1
    assert (axes.get_yscale() == "linear") == is_linear
    labels = [each.get_text() for each in axes.get_yticklabels()]
    assert len(set(labels)) == len(labels) > 4
    assert all(re.fullmatch(r"\D\d+(,\d{3})+", each) for each in labels)


def test_the_verdict_and_the_settings_that_differ_come_first(tmp_path):
    config = tc.PPOConfig(n_steps=8, env_kwargs={"pay": -69_510})
    runs = [tc.train(Paid, config, steps=8, gamma=x, out=tmp_path / str(x)) for x in (0.5, 0.9)]
    top, rest = write_report(runs).read_text().split("<h2>Learning")
    assert "No winner: these episodes cannot tell 0.5 from 0.9." in top
    assert "not their settings" in top
    assert "<td>-69,510</td>" in top
    assert "<td>gamma</td><td>0.5</td><td>0.9</td>" in top
    assert "<td>n_steps</td>" in rest
    assert "<td>n_steps</td>" not in top
    assert "were not compared: the env of 0.5 has no id" in (
        write_report([run.folder for run in runs]).read_text()
    )


def test_the_clip_chart_is_the_same_however_narrow_the_clip(drawn):
    moves, advantages = np.array([-1.5, 0.2, 300]), np.array([1.0, -1, 2])
    for clip_range in 0.002, 1e-6, 0:
        charts.clip_at_work(1 + clip_range * moves, advantages, clip_range, moves > 1)
    for axes in drawn[:2]:
        np.testing.assert_allclose(axes.collections[-1].get_offsets()[:, 0], moves, rtol=1e-6)
        (left, _), (right, _) = axes.transData.transform([(-1, 0), (1, 0)])
        assert right - left > axes.bbox.width / 3


def test_the_page_of_a_study(tmp_path):
    space = {"env_kwargs": [{"pay": 3, "size": HOSTILE[0]}, {"pay": HOSTILE[1]}], "n_steps": None}
    brief = {"steps": 8, "n_steps": 8, "trials": 6, "jobs": 1, "final_seeds": 1, "test_seeds": 2}
    tuned = tc.tune(Paid, space=space, out=tmp_path / "<b>", **brief)
    page = write_report(tuned).read_text()
    assert f"trial {tuned.verdict.winner}, scores 3.00 (95% interval 3.00 to 3.00)" in page
    assert page.count("<td>failed</td>") == sum(each.score is None for each in tuned.trials) > 0
    assert page.count("data:image/png") == 3
    assert "<script" not in page
    assert "study: &lt;b&gt;" in page


def test_names_with_control_characters_stay_text(tmp_path, capsys):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    names = ["\x1b[2Jred", "two\nlines", "c", "d"]
    brief = ["--steps", "256", "--eval-episodes", "1", "--feature-names", *names]
    main.run(["train", "CartPole-v1", *brief, "--out", str(folder)])
    main.run(["explain", str(folder), "--episodes", "1"])
    main.run(["report", str(folder)])
    for text in capsys.readouterr().out, (folder / "report.html").read_text():
        assert all(each in text for each in (r"\x1b[2Jred", r"two\nlines", r"caf\udce9"))
        assert "\x1b" not in text


class Lamp(Counter):
    """Each frame's brightness is 50 times the step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None, screen=True):
        super().__init__(length=4)
        self.render_mode, self.screen = render_mode, screen

    def render(self):
        if not self.screen:
            raise RuntimeError("no OpenGL context")
        return np.full((15, 21, 3), 50 * self.array[0], np.uint8)


@pytest.mark.parametrize("suffix", [".mp4", ".gif", ".webp"])
def test_a_video_holds_each_step_of_each_episode(tmp_path, suffix):
    path = write_video(tc.PPO(Lamp), tmp_path / f"video{suffix}", episodes=2)
    brightness = imageio.imread(path, index=None if suffix == ".mp4" else ...).mean(axis=(1, 2, 3))
    np.testing.assert_allclose(brightness, [0, 50, 100, 150] * 2, atol=3)


def test_the_video_command(runs):
    main.run(["video", str(runs[0]), "--max-episode-steps", "5"])
    assert imageio.imread(runs[0] / "video.mp4").shape == (5, 400, 600, 3)


def test_an_env_that_cannot_draw_gets_a_page_with_the_reason_and_no_video(tmp_path):
    run = tc.train(Lamp, steps=4, n_steps=4, env_kwargs={"screen": False}, out=tmp_path)
    with pytest.warns(UserWarning, match="no animation"):
        page = write_report(run).read_text()
    assert "No animation: the env could not draw itself (RuntimeError: no OpenGL context)" in page
    assert "Feature relevance over the episode" in page
    with pytest.raises(ValueError, match="no OpenGL context"):
        write_video(run, tmp_path / "video.gif")
    assert not (tmp_path / "video.gif").exists()


@pytest.mark.slow
def test_a_game_is_tuned_explained_and_reported_against_random_moves(tmp_path):
    config = tc.PPOConfig(n_envs=4, n_steps=64, learning_rate=0.01)
    brief = {"steps": 1024, "eval_episodes": 40}
    tuned = tc.tune(
        Nim, config, trials=1, final_seeds=1, test_seeds=2, jobs=1, out=tmp_path, **brief
    )
    run = tc.train(Nim, config, seed=tuned.trials[0].seed, out=tmp_path / "run", **brief)
    against_random = run.agent.evaluate(40, opponent="random")
    assert tuned.trials[0].score == against_random.mean_return > 0
    assert run.agent.rank_features(measured_episodes=40).mean_return == against_random.mean_return
    page = write_report(run).read_text()
    assert 'alt="win rate against env steps"' in page
    assert f"<td>{against_random.rates['win_rate']:.0%}</td>" in page
