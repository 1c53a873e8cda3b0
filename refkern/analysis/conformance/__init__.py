"""Seeded one-op models that cover the edge cases of kernels. Each format has a module with its `GENERATORS`."""
