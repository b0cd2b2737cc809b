"""One adapter for each interface that envs come with."""
