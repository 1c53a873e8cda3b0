"""`tune`: find the ops to keep in float, by running the source with the roundings of a low-precision model."""
