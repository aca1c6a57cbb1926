"""Loads, saves and fuses transformers' models. Only `listener` imports without transformers."""
