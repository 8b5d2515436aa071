"""Small models and data, and the state comparison, that the contract suites share."""

import random
import sys
from contextlib import contextmanager
from functools import cache

import numpy as np
import pandas as pd
from sklearn.ensemble import GradientBoostingClassifier

from xaudit.execution.hashing import ContentHasher

ROW_COUNT = 8
TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(88, 4)).round(2), columns=list("abcd"))
CLASS_INDICES = (TABLE.a - TABLE.b * TABLE.c > 0).to_numpy(int)
IMAGES = np.random.default_rng(0).random((len(TABLE), 2, 8, 8), dtype=np.float32)
# Sorted labels for the two classes. The pair (1, 2) overlaps the output indices.
LABEL_SETS = {"indices": (0, 1), "offset": (1, 2), "text": ("no", "yes")}


def get_labels(label_set):
    return np.array(LABEL_SETS[label_set])[CLASS_INDICES]


@cache
def train_booster(label_set="indices"):
    booster = GradientBoostingClassifier(n_estimators=4, max_depth=2, random_state=0)
    return booster.fit(TABLE, get_labels(label_set))


def build_network(data_kind):
    """Return a seeded two-class network for "table", or for `IMAGES`: "image" or "transformer"."""
    import torch
    from torch import nn
    from torch_fixtures import LambdaModule

    with torch.random.fork_rng():
        torch.manual_seed(1)
        if data_kind == "table":
            layers = nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)
        elif data_kind == "transformer":
            patches = nn.Conv2d(2, 8, 2, 2), nn.Flatten(2), LambdaModule(lambda x: x.mT)
            encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
            layers = *patches, encoder, nn.Flatten(), nn.Linear(128, 2)
        else:
            layers = nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(108, 2)
    network = nn.Sequential(*layers).double().eval()
    inputs = torch.tensor(TABLE.to_numpy() if data_kind == "table" else IMAGES).double()
    network[-1].bias.data -= network(inputs).detach().mean(dim=0)  # so that both classes occur
    return network


def get_global_random_state():
    torch = sys.modules.get("torch")
    torch_state = None if torch is None else torch.get_rng_state().tolist()
    _, numpy_keys, numpy_position, *_ = np.random.get_state()
    return random.getstate(), numpy_keys.tolist(), numpy_position, torch_state


@contextmanager
def assert_unchanged(*objects):
    """Assert that the block changes neither these objects nor the global random state."""
    content_hash = ContentHasher().compute_hash(objects)
    random_state = get_global_random_state()
    yield
    assert ContentHasher().compute_hash(objects) == content_hash
    assert get_global_random_state() == random_state
