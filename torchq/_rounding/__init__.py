"""Chooses one matrix's codes, or one input's scale, from statistics where there are some."""
