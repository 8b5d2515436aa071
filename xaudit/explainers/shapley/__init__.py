"""Shapley values and related solution concepts."""
