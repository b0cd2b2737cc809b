"""The torch engine's policies: the built-in layers as a module, or a user's own."""
