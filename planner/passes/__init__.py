"""The passes. Each takes a graph and gives a new one; `planner.pipeline` orders them."""
