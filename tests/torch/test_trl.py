"""Our GRPOTrainer against TRL's. benchmarks/grpo_against_trl.py runs every loss on every family."""

import gc
import importlib
import itertools
import tomllib
from unittest import mock

import pytest

trl = pytest.importorskip("trl")

import grpo  # noqa: E402
import huggingface_hub  # noqa: E402
import peft  # noqa: E402
from language_models import FAMILIES, WITHOUT_A_ROUTER_LOSS  # noqa: E402
from packaging.requirements import Requirement  # noqa: E402
from processes import ROOT  # noqa: E402

import trustclip.trl  # noqa: E402
from trustclip.torch.language import linear_operators  # noqa: E402


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    gc.freeze()  # each training collects garbage, which would walk all that the suite has loaded
    yield tmp_path_factory.mktemp("models")
    gc.unfreeze()


def assert_same_training(family, folder, fused, tolerance=1e-4, **settings):
    """Gives the logs. A `fused` loss never projects its rows a second time."""
    again = mock.Mock(wraps=linear_operators.linear_gradients)
    with mock.patch.object(linear_operators, "linear_gradients", again):
        error, ours, theirs = grpo.compare(family, folder, **settings)
    assert error <= tolerance
    assert again.called != fused
    for found, expected in zip(ours, theirs, strict=True):
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance)
    return ours


@pytest.mark.parametrize(
    ("loss_type", "family", "beta"),
    [*zip(grpo.LOSS_TYPES, itertools.cycle(FAMILIES), itertools.cycle([0.1, 0, 0.1]))],
)
def test_each_loss_type_takes_trls_steps_and_logs_its_metrics(folder, loss_type, family, beta):
    fused = loss_type != "vespo"
    logs = assert_same_training(family, folder, fused, loss_type=loss_type, beta=beta)
    assert all(value > 0 for name, value in logs[1].items() if name.endswith(("region_mean", "kl")))
    assert logs[1].get("cispo_clip_ratio") != 0


@pytest.mark.parametrize(
    ("fused", "settings"),
    [
        (True, {"num_iterations": 1, "beta": 0.1, "use_bias_correction_kl": False}),
        (True, {"delta": 1.3, "steps_per_generation": 4, "num_iterations": 1}),
        (True, {"mask_truncated_completions": True, "loss_type": "grpo"}),
        (True, {"eval_strategy": "steps", "per_device_eval_batch_size": 4, "beta": 0.1}),
        (True, {"cast_lm_head_to_fp32": True, "activation_checkpointing": False}),
        (False, {"importance_sampling_level": "sequence", "beta": 0.1}),
        (False, {"top_entropy_quantile": 0.5, "entropy_coef": 0.05}),
        (False, {"off_policy_mask_threshold": 0.01}),
        (False, {"delta": 1.1}),
        (False, {"loss_type": "cispo", "epsilon_high": 0.9}),
    ],
    ids=lambda each: " ".join(each) if isinstance(each, dict) else None,
)
def test_other_options_are_fused_or_go_through_trls_formula(folder, fused, settings):
    assert_same_training("llama", folder, fused, **settings)


@pytest.mark.parametrize(
    ("family", "loss_type"),
    [*((each, "dapo") for each in ["mixtral", *WITHOUT_A_ROUTER_LOSS]), ("glm4_moe", "vespo")],
)
def test_a_mixture_of_experts_gets_trls_router_loss(folder, family, loss_type):
    fused = loss_type != "vespo"
    logs = assert_same_training(
        family, folder, fused, loss_type=loss_type, router_aux_loss_coef=0.1
    )
    assert logs[0]["aux_loss"] > 0


@pytest.mark.parametrize("start", [True, "olora"])  # for the second, TRL adds a frozen adapter
def test_lora_with_its_reference_model(folder, start):
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=start)
    logs = assert_same_training("gemma2", folder, True, peft_config=lora, beta=0.1)
    assert logs[1]["kl"] > 0


def test_tool_outputs_are_left_out_of_the_loss(folder, monkeypatch):
    prepare = trl.GRPOTrainer._generate_and_score_completions

    def with_tool_outputs(self, prompts):
        inputs = prepare(self, prompts)
        return inputs | {"tool_mask": (inputs["completion_ids"] % 3 > 0).long()}

    monkeypatch.setattr(trl.GRPOTrainer, "_generate_and_score_completions", with_tool_outputs)
    assert_same_training("llama", folder, True, loss_type="grpo", beta=0.1)


def test_every_log_probability_is_ours_and_trls_head_never_runs(folder):
    trainer = grpo.trainer_for(trustclip.trl.GRPOTrainer, "cohere", folder, beta=0.1, bf16=True)
    with mock.patch("trl.trainer.utils._ChunkedLogProbFunction", None):
        change, logs = grpo.trained(trainer)
    assert change.norm() > 0
    assert logs[0]["kl"] == logs[0]["clip_ratio/region_mean"] == 0


def test_a_subclass_that_changes_the_log_probabilities_gets_their_gradient(folder):
    def with_doubled_log_probs(base):
        class Doubled(base):
            def _get_per_token_logps_and_entropies(self, *arguments, **options):
                log_probs, *rest = super()._get_per_token_logps_and_entropies(*arguments, **options)
                return 2 * log_probs, *rest

        return grpo.trained(grpo.trainer_for(Doubled, "llama", folder, max_steps=1))[0]

    changes = map(with_doubled_log_probs, [trustclip.trl.GRPOTrainer, trl.GRPOTrainer])
    assert grpo.relative_error(*changes) <= 1e-4


@pytest.mark.slow
def test_the_example_learns():
    if not huggingface_hub.try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors"):
        pytest.skip("needs `hf download distilbert/distilgpt2`")
    before, after = importlib.import_module("grpo_with_trl").main()
    assert before < -15 < after


def test_these_tests_run_on_the_version_that_the_extra_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = map(Requirement, project["optional-dependencies"]["trl"])
    (pin,) = (each.specifier for each in needs if each.name == "trl")
    assert pin == f"=={trl.__version__.rpartition('.')[0]}.*"


def test_another_version_of_trl_is_refused():
    with mock.patch.object(trl, "__version__", "1.22.0"), pytest.raises(ValueError, match="trl=="):
        importlib.reload(trustclip.trl)
