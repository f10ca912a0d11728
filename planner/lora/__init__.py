"""Low-rank adapters for any pytree of weights."""
