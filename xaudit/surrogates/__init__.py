"""Interpretable models of tabular data, used as challengers and as proxies of a black box."""
