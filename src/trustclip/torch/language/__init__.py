"""The losses that include a language model's output layer."""
