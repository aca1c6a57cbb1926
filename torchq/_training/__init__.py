"""Quantization-aware training of whole models."""
