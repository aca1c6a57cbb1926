"""torchq as a quantization method of diffusers."""
