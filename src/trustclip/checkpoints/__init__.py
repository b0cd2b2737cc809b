"""The checkpoint format, its migrations, and Stable-Baselines3's files."""
