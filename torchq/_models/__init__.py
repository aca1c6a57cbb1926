"""Selects a model's layers, plans how each is stored, and swaps them in place."""
