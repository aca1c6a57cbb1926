"""Runs the command line, as ``python -m torchq``."""

from torchq._cli.main import run

run()
