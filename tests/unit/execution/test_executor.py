"""The executor runs the units that its cache lacks."""

import threading

from xaudit.execution.cache import ResultCache
from xaudit.execution.factory import open_executor


def square_and_print(number):
    print(number)
    return number**2


def test_run_units_computes_only_uncached_units(tmp_path, capsys):
    with open_executor(tmp_path, None, None) as executor:
        assert executor.run_units(square_and_print, [(2,)], True) == [4]
    with open_executor(tmp_path, None, None) as executor:
        assert executor.run_units(square_and_print, [(0,), (2,), (3,)], True) == [0, 4, 9]
        assert executor.is_fully_cached
    assert capsys.readouterr().out.split() == ["2", "0", "3"]


def test_run_units_bypasses_cache_for_unhashable_function(tmp_path):
    lock = threading.Lock()
    with open_executor(tmp_path, None, None) as executor:
        assert executor.run_units(lambda: lock.locked(), [()], True) == [False]
        assert not executor.is_fully_cached
    assert not list(tmp_path.glob("work/*.zip"))


def test_cache_entry_of_previous_release_is_not_read(tmp_path):
    previous_key = "4e6590d7a1fd9b22788f57fc59d58bb3"  # of ("a", 1) in xaudit 0.1.0
    with open_executor(tmp_path, None, None) as executor:
        ResultCache(tmp_path).write_result(previous_key, "stale")
        assert executor.get_or_compute(lambda: "current", "a", 1) == "current"
        assert executor.get_or_compute(lambda: "recomputed", "a", 1) == "current"
