"""The convention for labels that the JAX and PyTorch sides share."""

IGNORED = -100  # A position with this label adds nothing to a language model's loss.
