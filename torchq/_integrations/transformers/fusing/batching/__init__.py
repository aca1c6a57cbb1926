"""Continuous batching: many requests share a fused model, and join and leave at any step."""
