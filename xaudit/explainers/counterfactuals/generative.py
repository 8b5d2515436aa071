"""Counterfactuals that a VAE (Mahajan et al. 2019) or a GAN (Liu et al. 2019) can generate."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, iter_slices, to_numpy
from xaudit.counterfactuals.causal_graph import StructuralCausalModel
from xaudit.errors import InputError
from xaudit.explainers.counterfactuals.candidates import flatten_rows
from xaudit.explainers.counterfactuals.latent import Decoder, LatentSearch, Penalty
from xaudit.explainers.counterfactuals.problem import (
    CounterfactualProblem,
    register_counterfactual_method,
)
from xaudit.optional import import_optional
from xaudit.random_state import create_rng
from xaudit.results.counterfactuals import Counterfactuals
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer, check_positive

DEFAULT_STEP_COUNT = 40
PRIOR_SAMPLE_COUNT = 1000
NETWORK_BATCH_SIZE = 256

_register_generative_method = partial(
    register_counterfactual_method,
    kinds=("table", "image", "series"),
    is_external=True,
    is_sampled=True,
)


@_register_generative_method("vae_counterfactual", persistent_options=("encoder", "decoder"))
def explain_vae_counterfactual(
    task: ExplanationTask,
    encoder: Any = None,
    decoder: Any = None,
    graph: Any = None,
    equations: Any = None,
    causal_weight: float = 10.0,
    steps: int = DEFAULT_STEP_COUNT,
    beta: float = 1.0,
    **problem_options: Any,
) -> Counterfactuals:
    """Search an autoencoder's latent space for the nearest counterfactual.

    Args:
        task: The rows to explain.
        encoder: Maps rows to codes. Without it and `decoder`, a small VAE is trained on the
            background.
        decoder: Maps codes to rows.
        graph: Maps each effect's column name to the names of its causes.
        equations: Structural equations by effect; see `StructuralCausalModel`.
        causal_weight: With a `graph`, the cost per unit of an effect's distance from its equation.
        steps: The number of search steps.
        beta: The weight of the KL divergence in training the built-in VAE.
        **problem_options: The goal and constraints; see `CounterfactualProblem.from_task`.

    Returns:
        At most one counterfactual per row, with the encoder and decoder in `settings`.
    """
    check_integer("steps", steps)
    problem = CounterfactualProblem.from_task(task, **problem_options)
    penalty = None
    if graph is not None or equations is not None:
        penalty = _build_causal_penalty(problem, graph, equations, causal_weight)
    if encoder is None and decoder is None:
        import_optional("torch", "torch")
        from xaudit.counterfactuals.autoencoder import Autoencoder

        autoencoder = Autoencoder(task.background, beta)
        encoder = autoencoder.encode
        decoder = autoencoder.decode
    elif beta not in (1, getattr(getattr(encoder, "__self__", None), "beta", 1)):
        raise InputError(
            f"beta={beta!r} applies to training the built-in VAE, but encoder= and decoder= are "
            "already trained. Leave out beta=."
        )
    encode = _wrap_network(encoder, "encoder")
    inputs = np.concatenate([problem.inputs, problem.reference_inputs])
    inputs = inputs.reshape(-1, *task.codec.feature_mask.feature_ids.shape)
    codes = np.concatenate(
        [
            to_numpy(encode(task.codec.decode_like(inputs[batch], None)))
            for batch in iter_slices(len(inputs), NETWORK_BATCH_SIZE)
        ]
    )
    if len(codes) != len(inputs) or codes.dtype.kind != "f":
        raise InputError(
            f"The encoder returned {len(codes)} codes of dtype {codes.dtype} for {len(inputs)} "
            "rows. Return one code of floats per row."
        )
    if not np.isfinite(codes).all():
        raise InputError("The encoder returned NaN or infinite values. Return finite codes.")
    input_codes, reference_codes = np.split(flatten_rows(codes), [len(problem.inputs)])
    decode = _build_decoder(task, decoder, "decoder", codes.shape[1:])
    search = LatentSearch(problem, decode, reference_codes, penalty)
    explanation = problem.build_explanation(search.find_nearest(steps, input_codes))
    return replace(explanation, settings={"encoder": encoder, "decoder": decoder})


@_register_generative_method("gan_counterfactual")
def explain_gan_counterfactual(
    task: ExplanationTask,
    generator: Any = None,
    latent_size: Any = None,
    steps: int = DEFAULT_STEP_COUNT,
    **problem_options: Any,
) -> Counterfactuals:
    """Search a generator's latent space for the nearest counterfactual.

    Args:
        task: The rows to explain.
        generator: Maps standard normal codes to rows.
        latent_size: The length or the shape of one code.
        steps: The number of search steps.
        **problem_options: The goal and constraints; see `CounterfactualProblem.from_task`.

    Returns:
        At most one counterfactual per row.
    """
    check_integer("steps", steps)
    code_shape = tuple(latent_size) if isinstance(latent_size, tuple | list) else (latent_size,)
    decode = _build_decoder(task, generator, "generator", code_shape)
    for length in code_shape:
        check_integer("latent_size", length)
    problem = CounterfactualProblem.from_task(task, **problem_options)
    codes = create_rng(task.seed, "codes").standard_normal((PRIOR_SAMPLE_COUNT, prod(code_shape)))
    return problem.build_explanation(LatentSearch(problem, decode, codes).find_nearest(steps))


def _build_causal_penalty(
    problem: CounterfactualProblem, graph: Any, equations: Any, weight: float
) -> Penalty:
    """Build the weighted sum of the structural equations' residuals, in units of distance."""
    check_positive("causal_weight", weight)
    causal_model = StructuralCausalModel(
        problem.task.background, problem.constraints.is_integer, graph, equations
    )
    return lambda inputs, candidates: (
        weight * causal_model.compute_residuals(inputs, candidates) @ (1 / problem.distance.scales)
    )


def _build_decoder(
    task: ExplanationTask, network: Any, parameter: str, code_shape: tuple[int, ...]
) -> Decoder:
    """Build a batched map from flattened codes to flattened rows from the user's `network`."""
    function = _wrap_network(network, parameter)
    codec = task.codec

    def decode_batch(codes: FloatArray) -> FloatArray:
        values = codec.encode(function(codes.reshape(-1, *code_shape)), f"the {parameter}'s result")
        if len(values) != len(codes):
            raise InputError(
                f"The {parameter} returned {len(values)} rows for {len(codes)} codes. Return one "
                "row per code."
            )
        if codec.kind != "table":  # round 8-bit pixels before the goal is evaluated
            values = codec.encode(codec.decode_like(values, None))
        return flatten_rows(values)

    return lambda codes: np.concatenate(
        [decode_batch(codes[batch]) for batch in iter_slices(len(codes), NETWORK_BATCH_SIZE)]
    )


def _wrap_network(network: Any, parameter: str) -> Callable[[Any], Any]:
    """Wrap a user's function. A torch module or its method gets tensors, on an eval-mode clone."""
    if not callable(network):
        raise InputError(f"{parameter}= must be a function or a torch module, not {network!r}.")
    torch = sys.modules.get("torch")
    module = getattr(network, "__self__", network)
    template_tensor = None
    if torch and isinstance(module, torch.nn.Module):
        from xaudit.models.pytorch.state import copy_sharing_parameters

        clone = copy_sharing_parameters(module).eval()
        network = clone if network is module else getattr(clone, network.__name__)
        template_tensor = next(clone.parameters(), torch.empty(0)).detach()

    def call_network(inputs: Any) -> Any:
        try:
            if torch and template_tensor is not None:
                with torch.no_grad():
                    result = network(template_tensor.new_tensor(to_numpy(inputs)))
            else:
                result = network(inputs)
        except Exception as error:
            raise InputError(f"The {parameter} failed: {type(error).__name__}: {error}") from error
        if hasattr(result, "rsample"):  # an encoder's distribution
            return result.mean
        return result[0] if isinstance(result, tuple) else result  # an encoder's mean

    return call_network
