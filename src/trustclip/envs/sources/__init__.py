"""How envs are made from an id, a function or a ready one."""
