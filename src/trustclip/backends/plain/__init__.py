"""The backend in plain torch operations, for any device that has no kernels of ours."""
