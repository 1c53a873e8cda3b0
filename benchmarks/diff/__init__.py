"""Score `refkern.diff` on correct conversions and on injected faults. See `python -m benchmarks.diff --help`."""
