"""The rows in PyTorch. Nothing here imports JAX, so it can run under another Python."""
