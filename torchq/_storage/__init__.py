"""Reads and writes checkpoints, and other tools' formats."""
