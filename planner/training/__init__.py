"""Training in which frozen means frozen."""
