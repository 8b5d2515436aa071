"""Measure the peak memory of an audit of a `DataLoader`: `python -m benchmarks.streaming`."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import xaudit
from benchmarks.pretrained import get_peak_gigabytes

IMAGE_SHAPE = (3, 128, 128)
SQUARE_SIZE = 32


class Squares(Dataset):
    """Noise images with a bright square, whose color channel is the label."""

    def __init__(self, indices):
        self.indices = indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, position):
        index = self.indices[position]
        generator = torch.Generator().manual_seed(index)
        image = torch.rand(IMAGE_SHAPE, generator=generator)
        top, left = torch.randint(IMAGE_SHAPE[1] - SQUARE_SIZE, (2,), generator=generator)
        label = index % IMAGE_SHAPE[0]
        image[label, top : top + SQUARE_SIZE, left : left + SQUARE_SIZE] += 1
        return image, label


def train_cnn(loader):
    """Train a CNN of one convolution for one epoch."""
    torch.manual_seed(0)
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network = nn.Sequential(nn.Conv2d(3, 6, 8, 8), nn.Softplus(), *pooling, nn.Linear(6, 3))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for images, labels in loader:
        nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return network.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["gradient"])
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--train-rows", type=int, default=2000)
    arguments = parser.parse_args()
    indices = range(arguments.rows + arguments.train_rows)
    loader = DataLoader(Squares(indices[: arguments.rows]), batch_size=64)
    train = DataLoader(Squares(indices[arguments.rows :]), batch_size=32, shuffle=True)
    network = train_cnn(train)
    start = time.process_time()
    result = xaudit.audit(network, loader, train=train, methods=arguments.methods, progress=False)
    print(result)
    for label, explanation in result.explanations.items():
        byte_count = explanation.data.nbytes + explanation.values.nbytes
        print(f"{label}: {len(explanation):,} rows, {byte_count / 1e9:.1f} GB of inputs and values")
    print(f"{time.process_time() - start:.0f} s of CPU, peak {get_peak_gigabytes():.2f} GB")


if __name__ == "__main__":
    main()
