"""Save small results of every class: `python tests/saved/make_samples.py NEW_DIRECTORY`.

Run it for a release that changes the saved format. Existing samples are never overwritten.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression

import xaudit
from xaudit.results.rules import Rules

FAST_OPTIONS = {"perturbations": 2, "permutations": 2}


def score_texts(texts):
    return [2.0 if "good" in text else 0.0 for text in texts]


def generate_samples():
    """Yield (name, result) pairs."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(200, 3)).round(2), columns=["a", "b", "c"])
    y = np.where(2 * X.a - X.b > 0, "yes", "no")
    inputs = X[:20]
    background = X[20:]
    model = LogisticRegression().fit(background, y[20:])
    methods = ["shap", "counterfactual", "tree_proxy", "mean_attribution"]
    options = {"methods": methods, "groups": ["p", "q"] * 10, **FAST_OPTIONS}
    yield "audit", xaudit.audit(model, inputs, y[:20], train=(background, y[20:]), **options)
    for name in ("metamodel", "submodular_pick"):
        yield name, xaudit.explain(model, inputs, name, background=background)

    for name, options in {
        "least_core": {},
        "shap_interactions": {},
        "sage": {"labelled": (inputs, y[:20])},
        "mace": {},
        "recourse": {"graph": {"b": ["a"]}},
    }.items():
        yield name, xaudit.explain(model, inputs[:2], name, background=background, **options)
    rule = {"conditions": ((("a", 0.5, np.inf),),), "rules": ("a > 0.5",), "data": inputs[:1]}
    yield "rules", Rules(np.eye(3)[:1], tuple(X), claimed_precision=np.array([0.9]), **rule)

    mixed = pd.DataFrame({"n": [1, 2], "code": pd.Categorical(["007", "None"]), "t": ["x", None]})
    yield "table", xaudit.explain(lambda x: 3.0 * x.n, mixed, background=mixed)
    yield "text", xaudit.explain(score_texts, ["a good day"])
    for name, data, features in [
        ("image", np.ones((1, 1, 4, 4)), xaudit.Images("patches", size=2)),
        ("series", np.ones((1, 2, 4)), xaudit.Series(2)),
    ]:
        options = {"background": 0 * data, "features": features}
        yield name, xaudit.explain(lambda x: x.reshape(len(x), -1)[:, 0], data, **options)

    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    options = {"layer": "1", "background": background}
    concepts = {"high a": background.nlargest(20, "a"), "low b": background.nsmallest(20, "b")}
    yield (
        "concepts",
        xaudit.explain(network, inputs, "tcav", concepts=concepts, target=1, **options),
    )
    yield "neurons", xaudit.explain(network, inputs, "neuron_shapley", **options)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir()
    for name, sample in generate_samples():
        sample.save(output_directory / name)
