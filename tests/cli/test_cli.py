"""The commands, as a user runs them."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
from numba.core import event
from processes import TRUSTCLIP, environment, output_of, run

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint
from trustclip.cli import main
from trustclip.runs.records.logs import read_metrics
from trustclip.runs.records.progress import Progress


def test_train_then_eval(tmp_path):
    output = output_of(*TRUSTCLIP, "train", "CartPole-v1", "--steps", "2e3", cwd=tmp_path)
    assert "starting from the preset for CartPole-v1" in output
    assert all(word in output for word in ("steps/s", "return", "KL", "clip", "EV"))
    assert "\x1b" not in output
    folder = tmp_path / "runs" / "CartPole-v1-1"
    assert read_metrics(folder)["steps"].tolist() == list(range(256, 2049, 256))
    result = json.loads(output_of(*TRUSTCLIP, "eval", folder, "--episodes", "20", "--json"))
    assert result["episodes"] == 20
    assert result["std_return"] >= 0
    assert f"mean return {result['mean_return']:.2f} over 20 episodes" in output


def test_an_atari_run_ends_on_its_own_last_line(tmp_path):
    brief = "--steps 16 --n-envs 1 --n-steps 16 --n-epochs 1 --batch-size 16 --eval-episodes 0"
    result = run(*TRUSTCLIP, "train", "ALE/Pong-v5", *brief.split(), cwd=tmp_path)
    assert "finished at 16 steps" in result.stdout
    assert "leaked" not in result.stderr


def test_a_terminal_gets_a_bar(tmp_path):
    screen, terminal = pty.openpty()
    command = [*TRUSTCLIP, "train", "CartPole-v1", "--steps", "1000"]
    process = subprocess.Popen(
        command, stdout=terminal, cwd=tmp_path, env=environment(TERM="xterm")
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    assert process.wait() == 0
    assert all(part in shown.decode() for part in ("━", "100%", "steps/s"))


def test_compiling_is_announced_once(capsys):
    with Progress(visible=True).following(1):
        assert capsys.readouterr().out == ""
        for _ in range(2):
            with event.trigger_event("numba:compile"):
                pass
    assert capsys.readouterr().out.count("compiling") == 1


@pytest.mark.parametrize(
    ("arguments", "blocked", "cause"),
    [
        ("train FrozenLake-v0", None, "FrozenLake-v1"),
        ("train CartPol-v1", None, "CartPole"),
        ("train LunarLander-v3", "Box2D", "pip install"),
        ("train MiniGrid-DoorKey-5x5-v0", "minigrid", "pip install minigrid"),
        ("train nowhere:Env-v0", None, "cannot import nowhere"),
        ("train CartPole-v1 --gama 0.9", None, "the nearest is --gamma"),
        ("train CartPole-v1 --n-envs 0", None, "n_envs"),
        ("train CartPole-v1 --config missing.yml", None, "missing.yml"),
        ("train CartPole-v1 --n-steps 1e12", None, "GiB"),
        ("train CartPole-v1 --seeds 3-1", None, "--seeds"),
        ("train CartPole-v1 --feature-names a b", None, "4 different names"),
        ("train CartPole-v1 --tensorboard", "tensorboard", '".[tensorboard]"'),
        ("train CartPole-v1 --policy networks:small", "torch", '".[torch]"'),
        ("report run", "matplotlib", '".[report]"'),
        ("export run --out agent.onnx", "onnx", '".[onnx]"'),
        ("eval nothing", None, "no checkpoint at nothing"),
        ("resume nothing", None, "not a run folder"),
        ("trian", None, "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, arguments, blocked, cause):
    code = (
        f"import sys; sys.modules[{blocked!r}] = None; from trustclip.cli.main import main; main()"
    )
    finished = run(sys.executable, "-c", code, *arguments.split(), cwd=tmp_path)
    assert finished.returncode != 0
    (line,) = finished.stderr.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", main._COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main.run([command, "--help"])
    assert "--allow-import" in capsys.readouterr().out


def test_an_existing_run_is_never_overwritten(tmp_path):
    arguments = ["train", "CartPole-v1", "--steps", "1", "--out", str(tmp_path)]
    main.run(arguments)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="already holds a run"):
        main.run([*arguments, "--seed", "1"])
    with pytest.raises(ValueError, match="left alone"):
        main.run(["export", str(tmp_path), "--out", str(tmp_path / "last.safetensors")])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_evaluation_keeps_the_best_and_stops_at_the_target(tmp_path, capsys):
    flags = [
        "--eval-every",
        "1000",
        "--eval-episodes",
        "4",
        "--target-return",
        "400",
        "--tensorboard",
    ]
    assert main.run(["train", "CartPole-v1", "--out", str(tmp_path), *flags]) == 0
    metrics = read_metrics(tmp_path)
    scores = metrics["eval_return"][np.isfinite(metrics["eval_return"])]
    assert len(scores) == metrics["steps"][-1] // 1000
    assert scores[:-1].max(initial=0) < 400 <= scores[-1]
    assert tc.PPO.load(tmp_path / "best.safetensors").evaluate(4).mean_return == pytest.approx(
        scores[-1]
    )
    assert main.run(["resume", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count(f"reached its target at {metrics['steps'][-1]:,.0f}") == 2

    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("entropy")
    assert [event.step for event in events] == metrics["steps"].tolist()


def test_resume_can_extend_a_run_but_not_change_it(tmp_path):
    flags = ["--no-preset", "--n-steps", "8", "--steps", "8", "--out", str(tmp_path)]
    main.run(["train", "toy_envs:Counter-v0", *flags])
    with pytest.raises(ValueError, match="--allow-import"):
        main.run(["resume", str(tmp_path)])
    with pytest.warns(UserWarning, match="episodes restart"):
        main.run(["resume", str(tmp_path), "--allow-import", "--steps", "24"])
    assert read_checkpoint(tmp_path)["progress"]["steps"] == 24
    config = tmp_path / "config.yml"
    assert "n_timesteps: 24" in config.read_text()
    config.write_text(config.read_text().replace("n_epochs: 10", "n_epochs: 5"))
    with pytest.raises(ValueError, match="n_epochs cannot change mid-run"):
        main.run(["resume", str(tmp_path), "--allow-import"])
