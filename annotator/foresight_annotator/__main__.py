"""The entry point of `python -m foresight_annotator`."""

from foresight_annotator.cli import main

main()
