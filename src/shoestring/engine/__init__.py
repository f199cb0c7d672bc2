"""The step, and the planner that decides how it runs."""
