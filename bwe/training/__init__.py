"""The shared training loop, and the model file format."""
