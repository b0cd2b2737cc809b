"""What a run writes and shows: its folder, checkpoints, logs and progress."""
