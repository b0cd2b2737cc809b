"""Opponents in PettingZoo envs: self-play against snapshots, and matches."""
