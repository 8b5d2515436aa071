"""Test whether ResNet-18's "zebra" class depends on stripes, and discover concepts in a cat photo.

Needs the `vision` extra, and downloads the weights (47 MB) on the first run. The photographs come
with scikit-image. Writes stripes.png and cat.png.
"""

import numpy as np
import torch
from PIL import Image
from skimage import data
from transformers import AutoModelForImageClassification

import xaudit
from xaudit.report.concept_plot import plot_concepts

IMAGE_SIDE = 96
ZEBRA_CLASS = 340
TABBY_CLASS = 281
rng = np.random.default_rng(0)
resnet = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")


def preprocess_image(image):
    pixels = np.asarray(image.resize((IMAGE_SIDE, IMAGE_SIDE))) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)


def sample_crops(photos, count, side_fraction=0.4):
    for index in range(count):
        photo = photos[index % len(photos)]
        side = int(side_fraction * min(photo.shape[:2]))
        top, left = rng.integers(np.array(photo.shape[:2]) - side)
        yield Image.fromarray(photo[top : top + side, left : left + side]).resize(
            (IMAGE_SIDE, IMAGE_SIDE)
        )


def overlay_pattern(pattern, images):
    """Overlay `pattern` on natural images, so that only the pattern distinguishes the concept."""
    for image in images:
        y, x = np.indices((IMAGE_SIDE, IMAGE_SIDE)) * rng.uniform(0.35, 0.7)
        angle = rng.uniform(0, np.pi)
        mask = pattern(x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle))
        yield Image.fromarray(np.asarray(image) * ~mask[..., None])


photos = [data.astronaut(), data.coffee(), data.rocket(), data.chelsea()]
patterns = {
    "stripes": lambda u, v: np.sin(u + np.sin(v / 4)) > 0,
    "dots": lambda u, v: np.sin(u) + np.sin(v) > 0.9,
    "nothing": lambda u, v: np.zeros(u.shape, dtype=bool),
}
concepts = {
    name: list(overlay_pattern(pattern, sample_crops(photos, 20)))
    for name, pattern in patterns.items()
}
model = (resnet, preprocess_image)
layer = "resnet.encoder.stages.2"

inputs = list(sample_crops(photos, 20))
background = list(sample_crops(photos, 80))
tcav_explanation = xaudit.explain(
    model, inputs, "tcav", layer=layer, concepts=concepts, background=background, target=ZEBRA_CLASS
)
print(tcav_explanation)
plot_concepts(tcav_explanation).savefig("stripes.png")

cat_images = list(sample_crops([data.chelsea()], 8, side_fraction=0.8))
ace_explanation = xaudit.explain(
    model, cat_images, "ace", layer=layer, count=4, background=background[:12], target=TABBY_CLASS
)
print(ace_explanation)
plot_concepts(ace_explanation).savefig("cat.png")
