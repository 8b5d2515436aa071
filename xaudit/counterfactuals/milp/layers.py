"""Extraction of a linear model or a ReLU network as affine layers with ReLUs between them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, to_numpy
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import Differentiable, find_linear_weights
from xaudit.models.verification import VerificationSet

type AffineLayer = tuple[FloatArray, FloatArray]  # (input_dim, output_dim) weights, and biases


def extract_layers(model: ModelAdapter) -> tuple[list[AffineLayer], bool] | None:
    """Return the layers and whether a softmax follows them; None for an unsupported model."""
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    from xaudit.models.estimators.pipelines import trace_columnwise_steps

    if (weights := find_linear_weights(model)) is not None:
        return [(weights, np.zeros(weights.shape[1]))], False
    feature_mask = model.codec.feature_mask
    input_dim = model.preprocessing_split.get_feature_ids(feature_mask).size
    if model.supports(Differentiable):
        return _extract_torch_layers(
            model.user_model, input_dim, model.output_spec.has_single_column
        )
    *transformers, estimator = getattr(model, "steps", [None])
    if type(estimator) not in (MLPClassifier, MLPRegressor) or estimator.activation != "relu":
        return None
    layers = list(zip(estimator.coefs_, estimator.intercepts_, strict=True))
    if estimator.out_activation_ == "logistic":  # equal to a softmax over (0, logit)
        layers[-1] = (np.pad(layers[-1][0], ((0, 0), (1, 0))), np.pad(layers[-1][1], (1, 0)))
    columnwise_count = trace_columnwise_steps(transformers, feature_mask.feature_ids)[0]
    if columnwise_count != len(transformers) or len(layers[0][0]) != input_dim:
        return None
    probes = VerificationSet(model, model.config.probe_inputs, model.config.probe_inputs)
    if probes.transform_by_split(model.preprocessing_split) is None:
        return None
    return layers, not model.output_spec.is_regression


def _extract_torch_layers(
    network: Any, input_dim: int, has_single_column: bool
) -> tuple[list[AffineLayer], bool] | None:
    """Fold the modules between consecutive ReLUs of an `nn.Sequential` into affine layers."""
    from torch import nn

    if any(module._forward_hooks or module._forward_pre_hooks for module in network.modules()):
        return None
    identity_types = (nn.Dropout, nn.Identity)
    modules = [module for module in _iter_modules(network) if type(module) not in identity_types]
    has_softmax = bool(modules) and type(modules[-1]) is (
        nn.Sigmoid if has_single_column else nn.Softmax
    )
    layers: list[AffineLayer] = [(np.eye(input_dim), np.zeros(input_dim))]
    for module in modules[:-1] if has_softmax else modules:
        weights, biases = layers[-1]
        if type(module) is nn.ReLU:
            layers.append((np.eye(len(biases)), np.zeros(len(biases))))
        elif type(module) is nn.Linear:
            matrix = _read_parameter(module.weight, 1).T
            layers[-1] = (weights @ matrix, biases @ matrix + _read_parameter(module.bias, 0))
        elif type(module) is nn.BatchNorm1d and module.track_running_stats:
            std = np.sqrt(_read_parameter(module.running_var, 1) + module.eps)
            gain = _read_parameter(module.weight, 1) / std
            centered = biases - _read_parameter(module.running_mean, 0)
            layers[-1] = (weights * gain, centered * gain + _read_parameter(module.bias, 0))
        else:
            return None
    if has_single_column:  # a logit z becomes (-z, z), and its sigmoid the softmax of (0, z)
        factors = np.array([0 if has_softmax else -1, 1])
        layers[-1] = (layers[-1][0] * factors, layers[-1][1] * factors)
    return layers, has_softmax


def _iter_modules(module: Any) -> Iterator[Any]:
    """Yield the modules of nested `nn.Sequential` containers in call order."""
    from torch import nn

    if type(module).forward is not nn.Sequential.forward:
        yield module
        return
    for child in module:
        yield from _iter_modules(child)


def _read_parameter(tensor: Any, default: float) -> FloatArray:
    """Return a tensor as a float64 array, or `default` for None."""
    return np.array(default) if tensor is None else to_numpy(tensor).astype(float)
