"""PPO on CartPole, written by hand from the public parts. It needs no torch."""

import gymnasium as gym
import numpy as np

import trustclip as tc
from trustclip import nn

N_ENVS, N_STEPS, N_EPOCHS = 8, 64, 10


def main(iterations=60, seed=0):
    rng = np.random.default_rng(seed)
    envs = gym.make_vec("CartPole-v1", N_ENVS, "sync", {"autoreset_mode": "SameStep"})
    actor = nn.MLP([4, 64, 64, 2], output_gain=0.01, rng=rng)
    critic = nn.Sequential(nn.Linear(4, 64, rng=rng), nn.Tanh(), nn.Linear(64, 1, rng=rng))
    optimizers = [nn.Adam(network, learning_rate=2e-3) for network in (actor, critic)]
    buffer = tc.RolloutBuffer(N_STEPS, N_ENVS, observation_shape=(4,))
    policy_loss, value_loss = tc.PPOClippedLoss(), tc.MSELoss()
    observations, _ = envs.reset(seed=seed)
    running, returns = np.zeros(N_ENVS), []

    for _ in range(iterations):
        buffer.clear()
        log_probs, values, next_values = np.zeros((3, N_STEPS, N_ENVS))
        for step in range(N_STEPS):
            logits = actor.forward(observations)
            actions = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
            following, rewards, terminated, truncated, info = envs.step(actions)
            buffer.add(observations, actions, rewards, terminated, truncated)

            running += rewards
            reached = following.copy()
            for index in np.flatnonzero(terminated | truncated):
                reached[index] = info["final_obs"][index]
                returns.append(running[index])
                running[index] = 0
            log_probs[step] = tc.log_probs(logits, actions)
            values[step] = critic.forward(observations)[:, 0]
            next_values[step] = critic.forward(reached)[:, 0]
            observations = following
        buffer.finish(log_probs, values, next_values, gamma=0.98, gae_lambda=0.9)

        for _ in range(N_EPOCHS):
            for batch in buffer.minibatches(128, rng):
                advantages = (batch.advantages - batch.advantages.mean()) / (
                    batch.advantages.std() + 1e-8
                )
                policy_loss.forward(
                    actor.forward(batch.observations),
                    batch.actions,
                    batch.log_probs,
                    advantages,
                    0.2,
                )
                actor.backward(policy_loss.backward())
                value_loss.forward(critic.forward(batch.observations), batch.returns)
                critic.backward(value_loss.backward())
                for optimizer in optimizers:
                    optimizer.step(max_grad_norm=0.5)
    return np.mean(returns[:20]), np.mean(returns[-20:])


if __name__ == "__main__":
    print("mean return went from {:.0f} to {:.0f}".format(*main()))
