"""Closed-loop evaluation: missions in the built-in world."""
