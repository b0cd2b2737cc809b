"""PettingZoo envs as batches of transitions, with a row for each agent of each env."""
