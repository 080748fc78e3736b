"""The built-in `LogReader` implementations, one for each log format."""
