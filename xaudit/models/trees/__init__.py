"""A library-independent representation of tree ensembles."""
