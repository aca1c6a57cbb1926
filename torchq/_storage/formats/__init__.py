"""Readers and writers of other tools' quantized models."""
