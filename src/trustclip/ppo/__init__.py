"""The algorithm alone: collect a rollout, estimate advantages, update."""
