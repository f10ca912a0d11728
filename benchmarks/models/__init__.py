"""Models in plain JAX, written as users write them and never edited to suit the planner."""
