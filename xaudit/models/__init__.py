"""One way to call, retrain and randomize a model, whatever its library."""
