"""Tables of cases, one per module of adapters."""
