"""Estimators that explain their own predictions, with scikit-learn's conventions."""

import lazy_loader

# The names in `__init__.pyi` load on first use, so that only the networks import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
