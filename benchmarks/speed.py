"""Compare xaudit with peer libraries in one process, on the same models, rows and cores.

`python -m benchmarks.speed` runs every suite in `benchmarks/suites/`; arguments select suites.
"""

import argparse
import pkgutil
from importlib import import_module

from benchmarks import suites
from benchmarks.harness import run_comparisons


def main():
    suite_names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=", ".join(suite_names))
    run_comparisons(
        comparison
        for name in parser.parse_args().suites or suite_names
        for comparison in import_module(f"{suites.__name__}.{name}").iter_comparisons()
    )


if __name__ == "__main__":
    main()
