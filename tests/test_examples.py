import importlib
from types import SimpleNamespace

import pytest
import torch


@pytest.mark.parametrize(
    ("name", "untrained", "trained"),
    [
        ("own_ppo_loop", 40, 200),
        pytest.param("reinforce", 60, 150, marks=pytest.mark.slow),
        ("dqn", 0.5, 0.5),
        pytest.param("clone_policy", 40, 400, marks=pytest.mark.slow),
        ("grid_game", 0.3, 0.8),
    ],
)
def test_the_example_learns(name, untrained, trained):
    before, after = importlib.import_module(name).main()
    assert before < untrained <= trained < after


def test_the_language_model_example_refuses_an_adapter_on_its_head():
    class Adapted(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden) + 1

    def model(head):
        return SimpleNamespace(get_output_embeddings=lambda: head)

    output_layer = importlib.import_module("finetune_distilgpt2").output_layer
    plain = torch.nn.Linear(2, 3)
    assert output_layer(model(plain)) == (plain.weight, plain.bias)
    with pytest.raises(TypeError, match="an adapter on it would be skipped"):
        output_layer(model(Adapted(2, 3)))
