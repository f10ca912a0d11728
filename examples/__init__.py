"""Programs that use the planner. Run them from the repository root with `python -m`."""
