"""Low-level control: action-chunking policies, path tracking and environment rollouts."""
