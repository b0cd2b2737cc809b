"""Seats and turns: a game's rollout, its opponents and self-play, and rounds of play."""
