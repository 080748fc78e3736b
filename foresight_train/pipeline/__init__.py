"""Recipes for the RLHF stages, the stage functions, and resumable runs of a whole recipe."""
