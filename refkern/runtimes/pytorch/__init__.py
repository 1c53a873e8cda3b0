"""PyTorch as the source of `diff`: PyTorch runs the model, and each node's result is recorded."""
