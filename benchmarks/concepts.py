"""Measure how often TCAV detects a color that determines the class, an irrelevant one, and noise.

Run `python -m benchmarks.concepts`.
"""

from functools import partial

import pandas as pd
import torch
from sklearn.datasets import load_digits

import xaudit
from benchmarks.suites.concepts import EXAMPLE_COUNT, build_colored_digits, train_cnn

MODEL_COUNT = 20
NOISE_CONCEPT_COUNT = 10  # per model
LAYER_OPTIONS = {
    "first convolution": {"layer": "1"},
    "second convolution": {"layer": "3"},
    "second convolution, `flatten=False`": {"layer": "3", "flatten": False},
    "last hidden layer": {"layer": "6"},
}


def iter_trials(seed):
    """Train a color classifier and a parity classifier, and yield TCAV's results by layer."""
    images, colors = build_colored_digits()
    # The digits are sorted by writer; shuffling makes all subsets identically distributed.
    permutation = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
    images = images[permutation]
    is_red = colors[permutation] == 0
    is_odd = torch.tensor(load_digits().target % 2)[permutation]
    red_concept = {"red": images[1100:][is_red[1100:]][:EXAMPLE_COUNT]}
    noise_concepts = dict(enumerate(images[1100:].split(EXAMPLE_COUNT)[:NOISE_CONCEPT_COUNT]))
    color_model = train_cnn(images[:1000], is_red[:1000].long(), seed)
    parity_model = train_cnn(images[:1000], is_odd[:1000].long(), seed)

    def compute_summary(model, concepts, **options):
        options |= {"background": images[:200], "target": 1, "concepts": concepts}
        return xaudit.explain(model, images[1000:1060], "tcav", **options).summary

    for name, options in LAYER_OPTIONS.items():
        run_tcav = partial(compute_summary, **options)
        noise_summary = run_tcav(color_model, noise_concepts)
        yield {
            "layer": name,
            "red decides": run_tcav(color_model, red_concept).significant.item(),
            "red is idle": run_tcav(parity_model, red_concept).significant.item(),
            "noise, p ≤ 0.05": (noise_summary.p_value <= 0.05).mean(),
            "noise, significant": noise_summary.significant.mean(),
        }


def main():
    trials = pd.DataFrame(trial for seed in range(MODEL_COUNT) for trial in iter_trials(seed))
    print(trials.groupby("layer", sort=False).mean().to_string(float_format="{:.1%}".format))


if __name__ == "__main__":
    main()
