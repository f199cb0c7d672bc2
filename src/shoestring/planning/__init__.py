"""How a job runs within a budget: the cost model, the planner and the governor."""
