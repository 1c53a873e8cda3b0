"""Feed the results of `tune` back to the real tools, and compare it with its peers."""
