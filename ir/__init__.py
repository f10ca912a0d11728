"""The layer graph IR: graphs of JAX primitives, and what can be known about them."""
