"""Compare Wachter, VAE and GAN counterfactuals, and plot them in counterfactuals.png.

It uses MNIST if XAUDIT_DATA names the directory of data sets, and otherwise scikit-learn's digits.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, softplus

import xaudit

if "XAUDIT_DATA" in os.environ:
    mnist = np.load(Path(os.environ["XAUDIT_DATA"], "mnist_5k.npz"))
    images = mnist["images"] / 255
    labels = mnist["labels"]
else:
    digits = load_digits()
    images = digits.images / 16
    labels = digits.target
torch.manual_seed(0)
order = torch.randperm(len(labels))
X_test = torch.tensor(images).float()[order[:20], None]
X = torch.tensor(images).float()[order[20:], None]
y = torch.tensor(labels).long()[order[20:]]
pixel_count = X[0].numel()


def build_network(input_count, output_count):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(input_count, 128), nn.LeakyReLU(0.2), nn.Linear(128, output_count)
    )


def apply_gradient_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


net = build_network(pixel_count, 10)
discriminator = build_network(pixel_count, 1)
generator = nn.Sequential(
    nn.Linear(16, 128),
    nn.BatchNorm1d(128),
    nn.ReLU(),
    nn.Linear(128, pixel_count),
    nn.Sigmoid(),
    nn.Unflatten(1, X.shape[1:]),
)
generator[3].bias.data = X.mean(0).flatten().logit(0.005)  # start from the mean image
net_optimizer, discriminator_optimizer, generator_optimizer = (
    torch.optim.Adam(module.parameters(), 0.001, (0.5, 0.999))
    for module in (net, discriminator, generator)
)
for batch_indices in torch.randint(len(X), (500, 64)):
    apply_gradient_step(net_optimizer, cross_entropy(net(X[batch_indices]), y[batch_indices]))
for batch_indices in torch.randint(len(X), (2000, 64)):
    generated = generator(torch.randn(64, 16))
    real_loss = softplus(-discriminator(X[batch_indices]))
    generated_loss = softplus(discriminator(generated.detach()))
    apply_gradient_step(discriminator_optimizer, (real_loss + generated_loss).mean())
    apply_gradient_step(generator_optimizer, softplus(-discriminator(generated)).mean())

methods = {
    "Wachter": "wachter",
    "VAE": "vae_counterfactual",
    "GAN": xaudit.method("gan_counterfactual", generator=generator, latent_size=16),
}
explanations = {
    name: xaudit.explain(net, X_test, method, background=X) for name, method in methods.items()
}
metrics = ["coverage", "validity", "proximity", "implausibility"]
scores = {
    name: [
        np.nanmean(getattr(xaudit.metrics, metric)(explanation, net, background=X))
        for metric in metrics
    ]
    for name, explanation in explanations.items()
}
table = pd.DataFrame(scores, index=metrics).T
print(table.round(2).to_string())

figure = Figure(figsize=(10, 4.5), layout="constrained")
images_by_label = {"Input": X_test[:, None]} | {
    name: explanation.counterfactuals for name, explanation in explanations.items()
}
for row_axes, (name, images_by_row) in zip(
    figure.subplots(4, 10), images_by_label.items(), strict=True
):
    row_axes[0].set_ylabel(name)
    for axes, candidates, desired_class in zip(
        row_axes, images_by_row, explanations["VAE"].target, strict=False
    ):
        axes.set(xticks=[], yticks=[], title=f"to {desired_class}" if name == "Input" else "")
        if len(candidates):
            axes.imshow(candidates[0, 0].numpy(), cmap="gray_r", vmin=0, vmax=1)
figure.savefig("counterfactuals.png")
