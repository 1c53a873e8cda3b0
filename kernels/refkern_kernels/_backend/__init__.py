"""Private: what makes the kernels fast. Nothing here changes what an op computes."""
