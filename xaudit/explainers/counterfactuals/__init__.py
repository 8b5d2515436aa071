"""Counterfactual methods and library adapters, which share `CounterfactualProblem`."""
