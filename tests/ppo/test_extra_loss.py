"""A torch module's own terms of the objective."""

import copy

import numpy as np
import pytest
import torch
from driving import weights
from torch import nn
from toy_envs import FindTheSquare

import trustclip as tc

ONE_STEP = tc.PPOConfig(n_steps=12, batch_size=12, n_epochs=1, max_grad_norm=1e9)


class WithTerms(nn.Linear):
    def __init__(self, terms, n_inputs=4):
        super().__init__(n_inputs, 5)
        self.terms, self.spare = terms, nn.Parameter(torch.ones(1))

    def forward(self, observations):
        return super().forward(observations.flatten(1))

    def extra_loss(self, batch):
        return self.terms(self, batch)


def test_terms_add_their_gradients_to_ppos_and_are_logged_by_name():
    def terms(module, batch):
        batch.observations.zero_(), batch.returns.zero_()  # which must not reach PPO's loss
        return {"decay": 0.5 * module.weight.square().sum(), "spare": 3 * module.spare}

    module, seen = WithTerms(terms), []
    plain, start = copy.deepcopy(module), module.weight.detach().clone()
    plain.terms = lambda *_: {}
    tc.PPO("CartPole-v1", ONE_STEP, policy=plain).learn(1)
    tc.PPO("CartPole-v1", ONE_STEP, policy=module).learn(1, seen.append)
    torch.testing.assert_close(module.weight.grad, plain.weight.grad + start)
    torch.testing.assert_close(module.bias.grad, plain.bias.grad)
    assert module.spare.item() == pytest.approx(1 - 3e-4)
    expected = {"loss/decay": 0.5 * start.square().sum().item(), "loss/spare": 3}
    assert seen[0].logged == pytest.approx(expected)


def test_a_run_logs_the_mean_over_the_minibatches_that_gave_a_term(tmp_path):
    calls = iter(range(99))

    def terms(*_):
        return {"late": torch.tensor(float(n))} if (n := next(calls)) > 3 else {}

    config = ONE_STEP.replace(batch_size=4)
    settings = {"steps": 36, "eval_episodes": 0, "out": tmp_path}
    run = tc.train("CartPole-v1", config, policy=WithTerms(terms), **settings)
    np.testing.assert_equal(run.metrics["loss/late"], [np.nan, 4.5, 7])


class Remembering(WithTerms):
    memory_size = 1

    def forward(self, observations, memory):
        return super().forward(observations), memory


@pytest.mark.parametrize(
    ("env", "kind", "shape", "action_type"),
    [
        ("CartPole-v1", Remembering, (4,), torch.int64),
        ("Pendulum-v1", WithTerms, (3,), torch.float32),
        (FindTheSquare, WithTerms, (12, 12, 3), torch.int64),
    ],
)
def test_the_batchs_rows_belong_together(env, kind, shape, action_type):
    batches = []
    module = kind(lambda _, batch: batches.append(batch) or {}, int(np.prod(shape)))
    config = ONE_STEP.replace(batch_size=99, chunk_length=5, normalize_advantage=False)
    agent = tc.PPO(env, config, policy=module).learn(1)
    (batch,), rows = batches, agent.core.trainer.rollout.rows
    order = [np.flatnonzero(rows.returns == each) for each in batch.returns.numpy()]
    assert (batch.observations.shape, batch.actions.dtype) == ((12, *shape), action_type)
    scale = 255 if env is FindTheSquare else 1
    for at, candidates in enumerate(order):
        shown = batch.observations[at].flatten().numpy() * scale
        (row,) = [each for each in candidates if np.allclose(rows.inputs[each], shown)]
        assert batch.actions[at].item() == rows.actions[row, 0]
        assert batch.advantages[at] == rows.advantages[row]


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (torch.zeros(()), "must give a dict"),
        ({1: torch.zeros(())}, "must give a dict"),
        ({"x": 0.5}, "0.5 for 'x'"),
        ({"x": torch.zeros(12)}, r"shape \(12,\) for 'x'"),
    ],
)
def test_what_is_not_a_dict_of_scalars_is_refused(terms, message):
    with pytest.raises(ValueError, match=message):
        tc.PPO("CartPole-v1", ONE_STEP, policy=WithTerms(lambda *_: terms)).learn(1)


def test_a_term_that_is_not_finite_is_named_and_spoils_no_weight():
    module = WithTerms(lambda module, _: {"root": (-module.spare).sqrt()})
    agent = tc.PPO("CartPole-v1", ONE_STEP.replace(batch_size=4), policy=module)
    before = copy.deepcopy(weights(agent))
    with pytest.raises(FloatingPointError, match="extra_loss gave nan for 'root'"):
        agent.learn(1)
    np.testing.assert_equal(weights(agent), before)
