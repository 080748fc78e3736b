"""Device selection."""

import torch


def get_default_device() -> str:
    """Return "cuda" if a GPU is available, and "cpu" otherwise."""
    return "cuda" if torch.cuda.is_available() else "cpu"
