"""Pure loss functions. They give one value per example or per pixel, so padding can be masked."""
