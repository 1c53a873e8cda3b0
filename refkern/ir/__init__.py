"""The graph representation that every format is read into."""
