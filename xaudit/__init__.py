"""Find out which explanations of a model can be trusted."""

import lazy_loader

from xaudit.version import __version__ as __version__

# The names in `__init__.pyi` load on first use, which keeps `import xaudit` free of numpy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
