"""The `Scene` record, the on-disk dataset and the log readers."""
