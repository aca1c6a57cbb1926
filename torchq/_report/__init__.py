"""Says what became of each layer, and how far the model has moved from its reference."""
