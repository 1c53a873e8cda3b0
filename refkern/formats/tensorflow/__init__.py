"""TensorFlow: frozen graphs, SavedModels and Keras files, and the adapters for their ops."""
