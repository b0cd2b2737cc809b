"""Run folders: training with logs, evaluations and checkpoints, for one seed or many."""
