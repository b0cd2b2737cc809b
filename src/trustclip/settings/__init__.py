"""`PPOConfig`, the presets and config files."""
