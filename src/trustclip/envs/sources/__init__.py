"""Makes envs from an id, a function or a ready one, and closes them."""
