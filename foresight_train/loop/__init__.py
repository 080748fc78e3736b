"""The plan-critique-refine episode: its messages, its completions and its stop rule."""
