"""Garbage collector settings of the test process and, through PYTHONPATH, of its subprocesses."""

import atexit
import gc

# With the default of 2,000, full collections repeatedly traverse the imported libraries' objects.
gc.set_threshold(50_000)
atexit.register(gc.freeze)  # the collections at interpreter shutdown skip frozen objects
