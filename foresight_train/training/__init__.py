"""What the trainers share: the loop, optimizers, distributed set-up, checkpoints and metrics."""
