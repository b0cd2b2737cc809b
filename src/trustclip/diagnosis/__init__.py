"""Says what is wrong with an env or with a run."""
