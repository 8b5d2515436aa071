"""Compare xaudit with captum on ResNet-18 on a CUDA device, and measure the load of an audit.

`python -m benchmarks.gpu` needs timm and captum. Both sides take images from host memory, return
values to it, and are given the same number of gradients or occlusions per image. A side's error is
relative to its own values in float32 with `REFERENCE_FACTOR` times the gradients.
"""

import argparse
import subprocess
from contextlib import suppress
from functools import partial

import numpy as np
import timm
import torch
from captum import attr

import xaudit
from benchmarks.harness import compute_relative_error, time_call
from benchmarks.markdown import print_header, print_row
from benchmarks.pretrained import sample_crops

BACKGROUND_SIZE = 16
PATH_COUNT = 32  # of expected gradients, with 4 gradients on each
PATCH_SIZE = 32
CAPTUM_BATCH_SIZES = (128, 256, 512, 1024, 2048)  # in model rows
REPEAT_COUNT = 3
REFERENCE_FACTOR = 8
REFERENCE_ROW_COUNT = 4


def load_problem(row_count, weights_path=None):
    """Return the network, preprocessed images and background images."""
    overlay = {"file": weights_path} if weights_path else None
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, pretrained_cfg_overlay=overlay)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    images = torch.stack(list(map(transform, sample_crops(row_count + BACKGROUND_SIZE))))
    return network.eval().cuda(), images[:row_count], images[row_count:]


def build_workloads(network, background, sample_factor=1):
    """Return, by method, xaudit's options, captum's function, and the model rows per image."""
    step_count = 50 * sample_factor
    path_count = PATH_COUNT * sample_factor
    gradient_count = 4 * path_count
    noise_count = 25 * sample_factor
    noise_scale = 0.15 * float(background.max() - background.min())
    patch_shape = (3, PATCH_SIZE, PATCH_SIZE)

    def run_gradient_shap(images, **options):
        explainer = attr.GradientShap(network)
        return explainer.attribute(images, background.cuda(), gradient_count, **options)

    def run_smoothgrad(images, **options):
        explainer = attr.NoiseTunnel(attr.Saliency(network))
        return explainer.attribute(
            images, nt_samples=noise_count, stdevs=noise_scale, abs=False, **options
        )

    def run_occlusion(images, **options):
        values = attr.Occlusion(network).attribute(images, patch_shape, patch_shape, **options)
        return values / np.prod(patch_shape)  # xaudit divides a patch's value among its elements

    return {
        "integrated_gradients": (
            {"steps": step_count},
            partial(attr.IntegratedGradients(network).attribute, n_steps=step_count),
            step_count,
        ),
        "expected_gradients": (
            {"background": background, "samples": path_count},
            run_gradient_shap,
            gradient_count,
        ),
        "smoothgrad": ({"samples": noise_count}, run_smoothgrad, noise_count),
        # Batching images is faster than captum's `perturbations_per_eval`.
        "occlusion": ({"size": PATCH_SIZE, "fill": 0}, run_occlusion, 1),
    }


def run_captum(attribute, X, batch_size, targets):
    batches = zip(X.split(batch_size), targets.split(batch_size), strict=True)
    values = [
        attribute(images.cuda().requires_grad_(), target=target).detach().sum(dim=1).cpu()
        for images, target in batches
    ]
    return torch.cat(values).numpy()


def measure_seconds(function, repeat_count=REPEAT_COUNT):
    """Return the shortest duration of `repeat_count` calls that follow a warm-up call."""
    function()
    return min(time_call(function)[1] for _ in range(repeat_count))


def measure_captum(attribute, X, targets, rows_per_image):
    """Return captum's shortest duration at the fastest batch size that fits in memory."""
    durations = {}
    for batch_size in {min(max(1, size // rows_per_image), len(X)) for size in CAPTUM_BATCH_SIZES}:
        run_batches = partial(run_captum, attribute, X, batch_size, targets)
        with suppress(torch.OutOfMemoryError):
            durations[run_batches] = measure_seconds(run_batches, 1)
    return measure_seconds(min(durations, key=durations.get))


def compare_with_captum(network, X, background):
    """Print timings and errors against captum in float32, and with torch's default of TF32."""
    print_header(["Method", "Images", "captum's precision", "Seconds", "Speed-up", "Error"])
    with torch.no_grad():
        targets = network(X.cuda()).argmax(dim=1)
    reference_rows = slice(REFERENCE_ROW_COUNT)
    run_reference_rows = partial(
        run_captum, X=X[reference_rows], batch_size=1, targets=targets[reference_rows]
    )
    references = build_workloads(network, background, REFERENCE_FACTOR)
    workloads = build_workloads(network, background)
    for method, (options, attribute, rows_per_image) in workloads.items():
        explain = partial(xaudit.explain, network, method=method, progress=False)
        reference_options, reference_attribute, _ = references[method]
        expected = explain(X[reference_rows], seed=1, **reference_options).values
        error = compute_relative_error(explain(X[reference_rows], **options).values, expected)
        seconds = measure_seconds(partial(explain, X, **options))
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        peer_expected = run_reference_rows(reference_attribute)
        for precision in ("ieee", "tf32"):
            torch.backends.cudnn.conv.fp32_precision = precision
            peer_error = compute_relative_error(run_reference_rows(attribute), peer_expected)
            peer_seconds = measure_captum(attribute, X, targets, rows_per_image)
            timings = f"{seconds:.3g} / {peer_seconds:.3g}", f"**{peer_seconds / seconds:.1f}×**"
            print_row([method, str(len(X)), precision, *timings, f"{error:.2g} / {peer_error:.2g}"])


def measure_utilization(function):
    """Return a call's seconds, and the share of them in which the device ran a kernel."""
    command = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    with subprocess.Popen([*command, "--id=0", "--loop-ms=50"], stdout=subprocess.PIPE) as monitor:
        try:
            seconds = time_call(function)[1]
        finally:
            monitor.terminate()
        return seconds, np.mean(list(map(int, monitor.stdout.read().split()))) / 100


def measure_audit(network, X, background, methods=None):
    """Print the duration and the device's load of an audit; its labels are only permuted."""
    train = background, np.arange(len(background))
    seconds, utilization = measure_utilization(
        partial(xaudit.audit, network, X, train=train, methods=methods, progress=False)
    )
    description = ", ".join(methods or ["the default methods"])
    print(f"Audit of {description} on {len(X)} images: {seconds:.1f} s, {utilization:.0%} busy")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[32, 128])
    parser.add_argument("--audit-rows", type=int, default=32)
    parser.add_argument("--weights", help="a local copy of the weights")
    arguments = parser.parse_args()
    max_row_count = max([*arguments.rows, arguments.audit_rows])
    network, X, background = load_problem(max_row_count, arguments.weights)
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for row_count in arguments.rows:
        compare_with_captum(network, X[:row_count], background)
    if arguments.audit_rows:
        for methods in (None, ["integrated_gradients", "smoothgrad", "occlusion"]):
            measure_audit(network, X[: arguments.audit_rows], background, methods)


if __name__ == "__main__":
    main()
