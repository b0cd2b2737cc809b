"""Chooses settings for an env."""
