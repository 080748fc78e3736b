"""Errors, files, logging, configuration, extensions and HTTP serving."""
