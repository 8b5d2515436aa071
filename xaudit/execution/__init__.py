"""Running work units on threads, processes or Dask, with a disk cache, a deadline and progress."""
