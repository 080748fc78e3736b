"""GRPO inside the plan-critique-refine loop. `trainer` has the whole of one step."""
