"""Compare Shapley estimators at equal model calls, on games against one baseline.

`python -m benchmarks.one_baseline` prints one row for each input and budget.
"""

import argparse
import warnings
from functools import partial

import numpy as np
from lightgbm import LGBMRegressor
from scipy.stats import gmean
from shapiq import approximator

from benchmarks import shapley_games
from benchmarks.harness import time_call
from benchmarks.markdown import print_header, print_row

CALL_BUDGETS = (200, 600, 2000)
_MIN_RATIO = 0.25  # keeps a nearly exact fit from dominating the geometric mean


def build_regression_msr(player_count, random_state):
    # With an XGBoost 3.5 proxy, shapiq 1.8 returns about three times the true values.
    proxy = LGBMRegressor(n_jobs=1, verbose=-1, min_child_samples=5, random_state=random_state)
    return approximator.RegressionMSR(
        player_count, "SV", proxy_model=proxy, random_state=random_state
    )


PEERS = {
    "OddSHAP": approximator.OddSHAP,
    "LeverageSHAP": approximator.LeverageSHAP,
    "KernelSHAP": partial(approximator.KernelSHAP, pairing_trick=True),
    "RegressionMSR": build_regression_msr,
}


def count_samples(game, call_budget):
    """Return the `samples` whose model calls are nearest to `call_budget`."""
    return max(2, round(call_budget / (2 * (game.player_count - 1))))


def run_peer(name, game, call_budget, seed):
    """Return the values of one of `PEERS`, with as many calls as xaudit may make."""
    call_count = 2 * (game.player_count - 1) * count_samples(game, call_budget) + 2
    estimator = PEERS[name](game.player_count, random_state=seed)
    return estimator.approximate(call_count, game.evaluate).get_n_order_values(1)


def compute_rms_error(estimates, references):
    """Return the root mean square over rows of the relative L2 error."""
    pairs = zip(estimates, references, strict=True)
    return np.sqrt(np.mean([np.sum((a - b) ** 2) / np.sum(b**2) for a, b in pairs]))


def measure_peer(name, games, references, call_budget):
    """Return a peer's error, and its CPU seconds per row."""
    estimates, _, seconds = time_call(
        lambda: [run_peer(name, game, call_budget, seed) for seed, game in enumerate(games)]
    )
    return compute_rms_error(estimates, references), seconds / len(games)


def measure_xaudit(games, references, call_budget):
    """Return xaudit's error, its CPU seconds per row, and the coverage of two standard errors."""
    explanations, _, seconds = time_call(
        lambda: [
            game.explain(
                exact=False, samples=count_samples(game, call_budget), tolerance=1e-9, seed=seed
            )
            for seed, game in enumerate(games)
        ]
    )
    is_covered = []
    for explanation, (expected, reference_error) in zip(explanations, references, strict=True):
        variances = explanation.error[0] ** 2 + reference_error**2 / len(expected)
        is_covered.extend((explanation.values[0] - expected) ** 2 <= 4 * variances)
    estimates = [explanation.values[0] for explanation in explanations]
    error = compute_rms_error(estimates, [expected for expected, _ in references])
    return error, seconds / len(games), np.mean(is_covered)


def main():
    inputs = shapley_games.TUNING_INPUTS | shapley_games.HELD_OUT_INPUTS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="run the inputs whose name contains this")
    pattern = parser.parse_args().match
    warnings.simplefilter("ignore")
    print_header(["Input", "Calls", "Best peer", "Error", "Ratio", "Seconds", "Coverage"])
    ratios = []
    for input_name in [name for name in inputs if pattern in name]:
        games = inputs[input_name]()
        references = [game.compute_reference() for game in games]
        expected = [values for values, _ in references]
        for call_budget in CALL_BUDGETS:
            error, seconds, coverage = measure_xaudit(games, references, call_budget)
            results = {name: measure_peer(name, games, expected, call_budget) for name in PEERS}
            peer_name = min(results, key=results.get)
            peer_error, peer_seconds = results[peer_name]
            ratios.append(max(error / peer_error, _MIN_RATIO))
            cells = [f"{error:.2g} / {peer_error:.2g}", f"{error / peer_error:.2f}"]
            cells += [f"{seconds:.2g} / {peer_seconds:.2g}", f"{coverage:.0%}"]
            print_row([input_name, str(call_budget), peer_name, *cells])
    print(f"\nGeometric mean ratio {gmean(ratios):.2f}, largest {max(ratios):.2f}")


if __name__ == "__main__":
    main()
