"""A start from demonstrations: they become a rollout, and the usual learners clone it."""
