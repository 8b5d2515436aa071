"""Adapters for third-party explainers, user functions and precomputed results."""
