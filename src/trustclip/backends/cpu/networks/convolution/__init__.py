"""The ready CNNs: where their values lie, their matrix product, and their two passes."""
