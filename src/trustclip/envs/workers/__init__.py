"""Steps envs in other processes."""
