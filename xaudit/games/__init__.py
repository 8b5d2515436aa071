"""Cooperative games: the model score as a function of the features that are present."""
