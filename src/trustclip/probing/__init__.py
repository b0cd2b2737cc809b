"""Plays an env at random, to say what is wrong with it and to choose settings for it."""
