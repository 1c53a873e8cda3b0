"""Reading and writing tensor files and model files."""
