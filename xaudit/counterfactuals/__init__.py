"""Goals, constraints, distances and solvers shared by counterfactual methods and metrics."""
