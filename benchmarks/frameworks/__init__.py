"""Rows whose models come from Flax, Equinox and Keras, each against its own jitted step."""
