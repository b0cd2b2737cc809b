"""From observations to distribution parameters and values, and their gradients back."""
