"""The interpreter: op registry, execution of one node, and execution of a graph."""
