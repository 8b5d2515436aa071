"""Methods that perturb or remove features."""
