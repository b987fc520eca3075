"""Pure loss functions that give one value an example."""
