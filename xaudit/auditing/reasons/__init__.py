"""Reason codes: the features that push each row toward a target, and how certain they are."""
