"""Experiments in the built-in world, each with its own config. Only the CLI imports them."""
