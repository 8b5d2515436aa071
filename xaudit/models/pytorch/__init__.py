"""The adapters for torch modules."""
