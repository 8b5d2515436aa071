"""Methods that explain the model as a whole."""
