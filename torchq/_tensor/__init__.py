"""The quantized tensor and its quantizer."""
