"""The cost of MACE, recourse, generative counterfactuals, FIDO and the least core.

Each is compared with the simpler xaudit method for the same purpose, on a small and a large input.
They solve harder problems, so there is no target. The generator is linear, because only the search
is timed.
"""

from functools import partial

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison


def build_comparison(method, peer_method, setting, model, X, background, **options):
    explain = partial(xaudit.explain, model, X, background=background)
    peers = {f"xaudit's {peer_method}": (partial(explain, peer_method), 0)}
    return Comparison(
        f"{method}, {len(X)} rows", setting, partial(explain, method, **options), peers
    )


def iter_table_comparisons(name, family, row_count, graph, **options):
    X_train, y_train, X, _ = tables.load_dataset(name).split_rows(row_count, 5000, seed=1)
    model = tables.build_one_hot_pipeline(tables.build_estimator(family, **options))
    model.fit(X_train, y_train)
    compare = partial(build_comparison, setting=f"{name}, {family}", model=model, X=X)
    yield compare("mace", "counterfactual", background=X_train)
    yield compare("recourse", "counterfactual", background=X_train, graph=graph)
    yield compare("least_core", "shap", background=X_train[:100])


def iter_image_comparisons(setting, images, labels, row_count):
    permutation = np.random.default_rng(0).permutation(len(labels))
    flattened = images[permutation].reshape(len(permutation), -1).astype(np.float32)
    mlp = tables.train_mlp(flattened, labels[permutation].astype(int))
    network = torch.nn.Sequential(torch.nn.Flatten(), mlp)
    X = flattened.reshape(-1, 1, *images.shape[1:])
    pca = PCA(16, whiten=True, random_state=0).fit(flattened)

    def generate_images(codes):
        return pca.inverse_transform(codes).reshape(-1, *X.shape[1:])

    compare = partial(build_comparison, model=network, X=X[:row_count], background=X[row_count:])
    yield compare("vae_counterfactual", "wachter", f"{setting}, training the VAE")
    yield compare(
        "gan_counterfactual", "wachter", setting, generator=generate_images, latent_size=16
    )
    yield compare("fido", "occlusion", setting)


def iter_comparisons():
    graph = {"body_mass_g": ["flipper_length_mm"]}
    yield from iter_table_comparisons("penguins", "linear", 5, graph)
    graph = {"credit_amount": ["duration_months"]}
    yield from iter_table_comparisons("german", "forest", 20, graph, max_depth=6)
    digits = load_digits()
    yield from iter_image_comparisons("digits, MLP", digits.images / 16, digits.target, 5)
    mnist = np.load(tables.get_data_path("mnist_5k.npz"))
    yield from iter_image_comparisons("MNIST, MLP", mnist["images"] / 255, mnist["labels"], 50)
