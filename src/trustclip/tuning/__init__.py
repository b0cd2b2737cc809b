"""Searches over settings with Optuna, and checks the winner on fresh seeds."""
