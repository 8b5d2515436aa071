"""The nearest counterfactual as a mixed-integer program, for models whose structure is known."""
