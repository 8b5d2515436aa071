"""Run the two randomization tests on a network, and detect a method that ignores its last layer."""

import torch
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale

import xaudit

X, y = load_wine(return_X_y=True)
X = torch.tensor(scale(X), dtype=torch.float32)
y = torch.tensor(y)


def train_network(X, y, seed):
    torch.manual_seed(seed)
    net = torch.nn.Sequential(torch.nn.Linear(13, 32), torch.nn.ReLU(), torch.nn.Linear(32, 3))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(X), y).backward()
        optimizer.step()
    return net


def explain_first_layer(model, inputs, target):
    return inputs * model[0].weight.abs().sum(dim=0)


result = xaudit.audit(
    train_network(X, y, seed=0),
    X,
    train=(X, y),
    fit=train_network,
    methods=["integrated_gradients", "deeplift", explain_first_layer],
    checks=["data_randomization", "model_randomization"],
)
print(result)
print(result.randomization_curves.round(2))
