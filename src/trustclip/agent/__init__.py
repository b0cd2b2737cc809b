"""`PPO`, the public face of training."""
