"""The package version, in a module that any layer can import."""

__version__ = "0.1.0"
