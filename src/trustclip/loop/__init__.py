"""The one loop under `learn` and `train`: callbacks, the snapshot, skipping, the envs' life."""
