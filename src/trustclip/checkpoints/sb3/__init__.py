"""Makes an agent from a `.zip` that Stable-Baselines3 (SB3) saved."""
