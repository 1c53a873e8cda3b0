"""A driver needs only NumPy and its runtime, and runs on Python 3.9. Reproducers carry a copy of its source."""
