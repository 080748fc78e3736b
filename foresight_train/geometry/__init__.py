"""Cameras, poses, polylines, plan distances and the plan overlay."""
