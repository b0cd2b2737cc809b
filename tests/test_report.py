"""The report, in a real browser."""

import os
import re
import shutil

import imageio.v3 as imageio
import numpy as np
import pytest
from PIL import Image
from processes import output_of
from toy_envs import Counter

import trustclip as tc
from trustclip.cli import main
from trustclip.envs.actions import ActionPart
from trustclip.report import write_report, write_video
from trustclip.report.charts import spread_over_seeds
from trustclip.report.health import findings
from trustclip.report.runs import Group, LoggedRun, load_groups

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
    pixels = np.asarray(Image.open(picture).convert("RGB"))[220:560]  # the learning chart
    for line_colour in (0x1F, 0x6F, 0xB2), (0xD9, 0x5F, 0x02):
        assert (np.abs(pixels - np.array(line_colour)).sum(axis=2) < 60).sum() > 200


def test_runs_that_differ_only_in_seed_are_one_group(runs):
    assert [len(group.runs) for group in load_groups(runs)] == [2, 1]


def test_seeds_that_share_a_finding_share_its_sentence(tmp_path):
    hasty = ["--steps", "256", "--learning-rate", "0.5", "--eval-episodes", "0", "--jobs", "1"]
    main.run(["train", "CartPole-v1", *hasty, "--seeds", "0-2", "--out", str(tmp_path)])
    main.run(["report", str(tmp_path)])
    (finding,) = re.findall(r".*moves far", (tmp_path / "report.html").read_text())
    assert "seed-0</b> and 2 more" in finding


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
        None, "run", None, {name: np.array(values, float) for name, values in columns.items()}
    )


def test_the_median_and_spread_follow_runs_of_unequal_length():
    runs = [
        logged(steps=range(1, len(y) + 1), y=y)
        for y in ([np.nan, 1, 5], [np.nan, 2], [np.nan, 9, 7])
    ]
    steps, spread = spread_over_seeds(Group("group", runs, {}), "y")
    assert (steps.tolist(), spread.T.tolist()) == ([2, 3], [[1, 2, 9], [5, 6, 7]])


@pytest.mark.parametrize(
    ("metric", "values", "kind", "words"),
    [
        ("approx_kl", [0.01, 0.3], "choice", "moves far"),
        ("clip_fraction", [0.1, 0.7], "choice", "Most rows are clipped"),
        ("entropy", [0.69, 0.001], "choice", "Entropy has collapsed"),
        ("entropy", [2.8, -6], "reals", "Entropy has collapsed"),
        ("entropy", [2.8, -1], "reals", None),
        ("explained_variance", [0, -0.2], "choice", "explains almost nothing"),
    ],
)
def test_only_an_unhealthy_figure_gets_a_sentence(metric, values, kind, words):
    healthy = {
        "approx_kl": [0.01],
        "clip_fraction": [0.1],
        "entropy": [0.6],
        "explained_variance": [0.9],
    }
    found = findings(logged(**healthy | {metric: values}), [ActionPart(kind, 2)])
    assert list(found) == ([metric] if words else [])
    assert not words or words in found[metric]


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
