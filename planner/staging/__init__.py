"""Splits a loss into a frozen prefix, computed once for each example, and the rest."""
