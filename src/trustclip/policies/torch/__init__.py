"""Policies whose network is a `torch.nn.Module`."""
