"""Keyboard teleoperation from a browser page."""
