"""Offline evaluation of planners by their distance to the expert plan, and its reports."""
