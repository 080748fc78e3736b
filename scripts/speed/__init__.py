"""The rows of scripts/bench.py. Each `prepare_*` function loads its inputs and returns a `Side`."""
