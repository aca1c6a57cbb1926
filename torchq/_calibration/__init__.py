"""Runs batches through a model, and gathers the statistics that rounding needs."""
