"""`PPO`, the public face of training, and its checkpoints."""
