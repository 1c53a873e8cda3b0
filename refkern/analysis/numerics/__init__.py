"""Tolerances, comparisons and error propagation, shared by all analyses."""
