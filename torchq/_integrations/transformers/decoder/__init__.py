"""Runs the blocks of a transformers language model in C++. `fusing.py` is the way in."""
