# Keys are env ids or patterns. Values start from RL Baselines3 Zoo's, or for Hopper CleanRL's.
# Acrobot and MountainCar were then tuned, on seeds that the benchmark does not use.
# A task on which `auto` does better has no preset.
CartPole-v1:
  n_timesteps: 100_000
  n_envs: 8
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: lin_0.001
  clip_range: lin_0.2
  feature_names: [cart position, cart velocity, pole angle, pole angular velocity]

Acrobot-v1:
  n_timesteps: 200_000
  n_envs: 16
  n_steps: 128
  learning_rate: lin_0.001
  gae_lambda: 0.94
  normalize: true
  feature_names: [cos shoulder, sin shoulder, cos elbow, sin elbow, shoulder speed, elbow speed]

MountainCar-v0:
  n_timesteps: 1_000_000
  n_envs: 16
  n_steps: 64
  n_epochs: 4
  learning_rate: lin_0.001
  ent_coef: 0.01
  gae_lambda: 0.98
  normalize: true
  feature_names: [position, velocity]

LunarLander-v3:
  n_timesteps: 1_000_000
  n_envs: 16
  n_steps: 1024
  n_epochs: 4
  gamma: 0.999
  gae_lambda: 0.98
  ent_coef: 0.01
  feature_names: [x, y, x velocity, y velocity, angle, angular velocity, left leg, right leg]

MiniGrid-DoorKey-5x5-v0:
  n_timesteps: 100_000
  n_envs: 8
  n_steps: 128
  learning_rate: 0.00025
  normalize: true
  env_wrapper: minigrid.wrappers.FlatObsWrapper

Hopper-v[45]:
  n_timesteps: 1_000_000
  learning_rate: lin_0.0003
  normalize: true

CartPoleNoVel-v1:
  <<: &small_lstm
    policy: lstm
    lstm_hidden_size: 64
    net_arch: [64]
    activation: relu
    ortho_init: false
  n_timesteps: 100_000
  normalize: true
  n_envs: 8
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: lin_0.001
  clip_range: lin_0.2

PendulumNoVel-v1:
  <<: *small_lstm
  n_timesteps: 100_000
  normalize: true
  n_envs: 4
  n_steps: 1024
  batch_size: 128
  gamma: 0.9
  learning_rate: 0.001
  use_sde: true
  sde_sample_freq: 4

popgym-RepeatPreviousEasy-v0:
  <<: *small_lstm
  n_timesteps: 300_000
  n_envs: 16
  n_steps: 64
  batch_size: 256
  n_epochs: 4
  gamma: 0.5
  learning_rate: lin_0.005
  norm_reward: true

classic/tictactoe-v3:
  <<: &self_play
    n_envs: 16
    n_steps: 128
    batch_size: 256
    n_epochs: 4
    net_arch: [128, 128]
    activation: relu
    learning_rate: lin_0.002
    eval_episodes: 200
  n_timesteps: 300_000
  gamma: 1.0
  ent_coef: 0.15
  snapshot_share: 0.2

classic/connect_four-v3:
  <<: *self_play
  n_timesteps: 400_000
  n_envs: 32
  n_steps: 64
  gamma: 0.9
  gae_lambda: 0.8
  ent_coef: 0.1

mpe/simple_spread-v4:
  n_timesteps: 500_000
  n_envs: 16
  n_steps: 25
  batch_size: 240
  n_epochs: 8
  gamma: 0.9
  gae_lambda: 0.6
  learning_rate: lin_0.003
  ent_coef: 0.01
  normalize: true

# The speaker sees only the goal, so its critic can judge nothing without the state.
mpe/simple_speaker_listener-v4:
  n_timesteps: 400_000
  n_envs: 8
  n_steps: 64
  batch_size: 128
  n_epochs: 6
  gamma: 0.9
  gae_lambda: 0.6
  learning_rate: lin_0.003
  ent_coef: lin_0.05
  normalize: true
  critic_state: true

ALE/*-v5:
  n_timesteps: 10_000_000
  n_envs: 8
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_0.00025
  clip_range: lin_0.1
  ent_coef: 0.01
  norm_reward: true
  env_kwargs: {frameskip: 1}
  env_wrapper:
    - AtariPreprocessing
    - trustclip.envs.atari:FireToStart
    - FrameStackObservation: {stack_size: 4}

# Tuned on examples/go1.py. It is for a hundred envs or more.
robot:
  n_steps: 16
  batch_size: 1/4
  n_epochs: 4
  gamma: 0.97
  gae_lambda: 0.9
  learning_rate: lin_0.001
  max_grad_norm: 1.0
  normalize: true
  center_rewards: true
  net_arch: [128, 64]
  activation: elu
  log_std_init: -0.7
  on_bad_step: skip
