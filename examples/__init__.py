"""Programs that use torchq as its users would."""
