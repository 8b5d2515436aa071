"""Loading of models and datasets from files."""
