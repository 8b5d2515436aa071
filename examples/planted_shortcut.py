"""Test which methods reveal that a CNN learned a faint corner mark instead of the digit."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import xaudit

digits = load_digits()
rng = np.random.default_rng(0)
X = np.pad(np.kron(digits.images / 16, np.ones((2, 2))), [(0, 0), (4, 4), (4, 4)])
X = torch.tensor(X + rng.normal(0, 0.05, X.shape), dtype=torch.float32)[:, None]
y = torch.tensor(digits.target % 2)
mark_mask = np.zeros((24, 24), dtype=bool)
mark_mask[:4, :4] = True
X_marked = X + 0.5 * y[:, None, None, None] * torch.tensor(mark_mask)  # on every odd digit


def train_network(X):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 8, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(968, 2))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01, weight_decay=0.01)
    for batch_indices in torch.randint(40, len(X), (300, 32)):
        nn.functional.cross_entropy(net(X[batch_indices]), y[batch_indices]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net.eval()


net = train_network(X_marked)
clean_net = train_network(X)
for condition, images in {"with": X_marked, "without": X}.items():
    recall = net(images[y == 1]).argmax(1).float().mean()
    print(f"Recall of odd digits {condition} the mark: {recall:.0%}")


def copy_input(model, images, target):
    """Return the image itself, a control that is independent of the model."""
    return images


def explain_clean_model(model, images, target):
    """Return a plausible but unfaithful map, from a model trained without the mark."""
    return xaudit.explain(clean_net, images, "deeplift", background=X, target=target).values


result = xaudit.audit(
    net,
    X_marked[:40],
    background=X_marked[40:],
    methods=[
        "integrated_gradients",
        "deeplift",
        "occlusion",
        "lime",
        copy_input,
        explain_clean_model,
    ],
    checks=["fidelity"],
    truth=mark_mask,
    progress=False,
)
scores = result.scores.pivot(index="method", columns="metric", values="mean")
table = result.ranking.set_index("method")[["tier", "failed"]]
table = table.join(scores[["deletion_share", "pointing_game", "relevance_mass"]])
print(f"The mark covers {mark_mask.mean():.0%} of an image.")
print(table.round(2).to_string())
