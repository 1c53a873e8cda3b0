"""Equivalence checking of a model and its conversion by cut points. docs/diff.md states the algorithm."""
