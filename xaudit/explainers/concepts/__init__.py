"""Methods that attribute to the internals of a network: concepts and neurons."""
