"""The PPO loop, and what configures, feeds, records and saves it."""
