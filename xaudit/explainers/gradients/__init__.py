"""Gradient methods for differentiable models."""
