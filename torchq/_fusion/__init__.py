"""Turns a quantized model into programs for the engine, with torch's own ops between them."""
