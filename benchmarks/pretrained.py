"""Measure the time and peak memory of audits of pretrained models.

`python -m benchmarks.pretrained resnet` and `vit` need timm; `distilbert` needs transformers.
"""

import argparse
import resource
import sys
import time

import numpy as np

import xaudit


def sample_crops(image_count):
    """Sample square PIL crops of the photographs in scikit-image and scikit-learn."""
    from PIL import Image
    from skimage import data
    from sklearn.datasets import load_sample_images

    photos = [data.chelsea(), data.astronaut(), data.coffee(), data.rocket()]
    photos += load_sample_images().images
    rng = np.random.default_rng(0)
    crops = []
    for index in range(image_count):
        photo = photos[index % len(photos)]
        crop_size = int(min(photo.shape[:2]) * rng.uniform(0.6, 1))
        top, left = (rng.integers(length - crop_size + 1) for length in photo.shape[:2])
        crops.append(Image.fromarray(photo[top : top + crop_size, left : left + crop_size]))
    return crops


def load_timm_model(name, arguments, **options):
    """Return a pretrained network and its preprocessing for images of `arguments.image_size`."""
    import timm

    network = timm.create_model(name, pretrained=True, **options).eval().to(arguments.device)
    config = timm.data.resolve_model_data_config(network)
    config["input_size"] = (3, arguments.image_size, arguments.image_size)
    return network, timm.data.create_transform(**config)


def load_resnet(arguments):
    """Return (model, X, train). The labels are predictions; the audit only permutes them."""
    model = load_timm_model("resnet18.a1_in1k", arguments)
    images = sample_crops(2 * arguments.rows)
    X, X_train = images[: arguments.rows], images[arguments.rows :]
    return model, X, (X_train, xaudit.explain(model, X_train, "gradient").target)


def load_vit(arguments):
    """Return (model, X, None) for ViT-Tiny."""
    name = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    model = load_timm_model(name, arguments, img_size=arguments.image_size)
    return model, sample_crops(arguments.rows), None


def load_distilbert(arguments):
    """Return (model, X, train)."""
    from transformers import pipeline

    from benchmarks.signals import load_sentences

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    X_train, y_train, X, _ = load_sentences().split_rows(arguments.rows, 200, seed=0)
    return pipeline("text-classification", name, device=arguments.device), X, (X_train, y_train)


LOADERS = {"resnet": load_resnet, "vit": load_vit, "distilbert": load_distilbert}


def get_peak_gigabytes():
    """Return the peak resident memory of this process, mapped files included."""
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, KiB on Linux
    return max_rss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=LOADERS)
    parser.add_argument("methods", nargs="*", help="by default, the audit's default methods")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--workers", type=int, help="as for xaudit.audit")
    parser.add_argument("--scheme", help="as for xaudit.audit")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--explain", action="store_true", help="only explain, with no audit")
    arguments = parser.parse_args()
    model, X, train = LOADERS[arguments.model](arguments)
    start = time.perf_counter()
    if arguments.explain:
        for method in arguments.methods:
            print(xaudit.explain(model, X, method)[0], f"\n{time.perf_counter() - start:.1f} s")
    else:
        options = {"scheme": arguments.scheme, "workers": arguments.workers}
        result = xaudit.audit(model, X, train=train, methods=arguments.methods or None, **options)
        print(result, *result.verdicts.itertuples(index=False, name=None), sep="\n")
    gigabytes = get_peak_gigabytes()
    seconds = f"{time.perf_counter() - start:.0f} s, {time.process_time():.0f} CPU-seconds"
    print(f"\n{seconds}; the process peaked at {gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
