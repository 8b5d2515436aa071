"""Encoding of user inputs as features, and the removal and perturbation of features."""
