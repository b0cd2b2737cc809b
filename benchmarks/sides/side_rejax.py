"""rejax compiles the whole run, on gymnax's CartPole, so its update cannot be timed alone."""

import time

import jax
import protocol
from rejax import PPO

env, steps, values = protocol.settings()
algorithm = PPO.create(
    env=env,
    agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
    total_timesteps=steps,
    eval_freq=steps,
    num_envs=values["n_envs"],
    num_steps=values["n_steps"],
    num_epochs=values["n_epochs"],
    num_minibatches=values["n_envs"] * values["n_steps"] // values["batch_size"],
    learning_rate=3e-4,
    max_grad_norm=0.5,
    gamma=0.99,
    gae_lambda=0.95,
    clip_eps=0.2,
    vf_coef=0.5,
    ent_coef=0.0,
)
train, key = jax.jit(algorithm.replace(eval_callback=lambda *_: ()).train), jax.random.PRNGKey(0)
jax.block_until_ready(train(key))
figures, start = protocol.so_far(), time.perf_counter()
state, _ = jax.block_until_ready(train(key))
rate = steps / (time.perf_counter() - start)
_, returns = algorithm.eval_callback(algorithm, state, key)
protocol.report(**figures, rate=rate, score=float(returns.mean()))
