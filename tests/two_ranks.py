"""Run by torchrun: trains on two ranks, and repeats their first update in one process."""

import numpy as np
import torch
from twins import TwoNetworks

import trustclip as tc
from trustclip.ppo import loop
from trustclip.ppo.buffer import Batch
from trustclip.ppo.ranks import Ranks, launched_ranks


class JoinedBuffer:
    """Replays the ranks' epochs, with each pair of their minibatches joined into one."""

    def __init__(self, epochs_by_rank, batch_size):
        self.epochs, self.batch_size = zip(*epochs_by_rank, strict=True), batch_size

    def shuffled(self, rng):
        pairs = zip(*(epoch.split(self.batch_size) for epoch in next(self.epochs)), strict=True)
        columns = zip(*(batch[:-1] for pair in pairs for batch in pair), strict=True)
        return Batch(*map(np.concatenate, columns), None)


def weights(agent):
    policy = agent._model.policy
    if hasattr(policy, "network"):
        return np.concatenate([p.detach().flatten() for p in policy._trained])
    return policy.parameters.copy()


def check(ranks, env, use_torch, **settings):
    def make(batch_size, ranks, torch_seed=0):
        config = tc.PPOConfig(
            n_envs=2, n_steps=40, n_epochs=4, batch_size=batch_size, normalize=True, **settings
        )
        module = TwoNetworks(tc.PPO(env, seed=torch_seed)._model.policy) if use_torch else None
        return tc.PPO(env, config, policy=module, _ranks=ranks)

    agent, epochs, history, raw = make(32, ranks, torch_seed=ranks.rank), [], [], []
    envs = agent._trainer.open(agent._source)
    buffer, step = agent._trainer.buffer, envs.step
    raw.append(envs.driver.observations.copy())

    def shuffled_and_recorded(rng):
        epoch = type(buffer).shuffled(buffer, rng)
        epochs.append(epoch._replace(advantages=epoch.advantages.copy()))
        return epoch

    buffer.shuffled = shuffled_and_recorded
    envs.step = lambda actions: (step(actions), raw.append(envs.driver.observations.copy()))[0]
    agent.learn(160, history.append)

    alone, all_epochs = make(64, Ranks()), ranks.gather(epochs)
    assert not np.array_equal(*(each[0].observations for each in all_epochs))
    config, start = alone.config, weights(alone)
    rates = loop.Rates.at(config, 1.0)
    losses = loop.update(
        alone._model.policy, JoinedBuffer(all_epochs, 32), config, rates, None, Ranks()
    )
    assert len(losses) == history[0].minibatches
    assert (len(losses) < 12) == ("target_kl" in settings)
    assert np.abs(weights(alone) - start).max() > 1e-3
    np.testing.assert_allclose(weights(agent), weights(alone), rtol=0, atol=1e-5)

    agent.learn(480)
    assert agent.steps == 640
    normalizer, seen = (
        agent._model.observation_normalizer,
        np.concatenate(np.concatenate(ranks.gather(raw))),
    )
    np.testing.assert_allclose(normalizer.mean, seen.mean(0, dtype=float), rtol=1e-5)
    np.testing.assert_allclose(
        normalizer.moments[2] / len(seen), seen.var(0, dtype=float), rtol=1e-3
    )
    np.testing.assert_equal(
        *ranks.gather([weights(agent), normalizer.moments, agent._model.reward_normalizer.moments])
    )


torch.set_num_threads(1)
with launched_ranks() as ranks:
    for use_torch in False, True:
        check(ranks, "Pendulum-v1", use_torch, ent_coef=0.01)
        check(ranks, "CartPole-v1", use_torch, target_kl=0.002, learning_rate=0.003)
    print(f"rank {ranks.rank} of {ranks.size} agrees")
