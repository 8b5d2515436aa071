"""The big-M encoding of a ReLU network, with a binary variable for each unstable unit."""

from typing import NamedTuple

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.counterfactuals.milp.domain import FeatureOptions, ValueDomain
from xaudit.counterfactuals.milp.layers import AffineLayer
from xaudit.counterfactuals.milp.program import MixedIntegerProgram, ModelEncoding
from xaudit.errors import NotApplicableError
from xaudit.models.base import ModelAdapter

MAX_HIDDEN_UNITS = 512
MAX_ENUMERATED_SPAN = 32  # enumerating a short range of integers lets a cut exclude a tie
BIG_M_PADDING = 1e-3  # well above the solver's feasibility tolerance


class _FeatureTerms(NamedTuple):
    """One feature's contribution to the first layer."""

    variables: list[int]
    weights: FloatArray  # (variable_count, unit_count)
    extreme_effects: FloatArray  # (extreme_count, unit_count)
    extreme_costs: FloatArray  # (extreme_count,)


class NetworkEncoder:
    """Encodes a linear model or a ReLU network in a program.

    Args:
        model: The model's adapter.
        layers: Its affine layers after preprocessing, with a ReLU between each two.
        has_softmax: Whether the model's outputs are the softmax of the last layer's.

    Attributes:
        score_resolution: The smallest nonzero difference between two scores; 0 if continuous.
    """

    score_resolution = 0.0

    def __init__(self, model: ModelAdapter, layers: list[AffineLayer], has_softmax: bool) -> None:
        unit_count = sum(len(biases) for _, biases in layers[:-1])
        if unit_count > MAX_HIDDEN_UNITS:
            raise NotApplicableError(
                f"The network has {unit_count} hidden units, but a proof is limited to "
                f"{MAX_HIDDEN_UNITS}. Use 'counterfactual' or 'wachter'."
            )
        self.has_softmax = has_softmax
        self._split = model.preprocessing_split
        self._layers = layers
        self._feature_ids = self._split.get_feature_ids(model.codec.feature_mask)
        # By interval feature, the (2, unit_count) slopes and intercepts of the first layer.
        self._affine_maps: dict[int, FloatArray] = {}

    def transform_inputs(self, inputs: FloatArray) -> FloatArray:
        """Return the (row_count, transformed_count) inputs of the first layer."""
        return self._split.transform(inputs)

    def predict_scores(self, inputs: FloatArray) -> FloatArray:
        """Return the (row_count, output_count) outputs of the last affine layer."""
        activations = self.transform_inputs(inputs).astype(float)
        for weights, biases in self._layers[:-1]:
            activations = (activations @ weights + biases).clip(min=0)
        weights, biases = self._layers[-1]
        return activations @ weights + biases

    def prepare_domain(self, domain: ValueDomain) -> None:
        """Fit an affine map to each interval's preprocessing, or enumerate the interval."""
        self._domain = domain
        self._feature_ids = domain.convert_feature_ids(self._feature_ids)
        for feature_id, (values, transformed) in list(domain.intervals.items()):
            columns = transformed[:, self._feature_ids == feature_id]
            span = values[-1] - values[0]
            slopes = (columns[-1] - columns[0]) / (span or 1)
            errors = np.abs(columns[0] + np.outer(values - values[0], slopes) - columns)
            is_affine = (errors <= 5e-7 * np.abs(columns).max(axis=0)).all()
            if not is_affine or (domain.is_integer(feature_id) and span <= MAX_ENUMERATED_SPAN):
                domain.enumerate_integers(feature_id, "linear")
            else:
                affine_map = np.array([slopes, columns[0] - values[0] * slopes])
                self._affine_maps[feature_id] = affine_map @ self._get_input_weights(feature_id)

    def encode_model(
        self,
        program: MixedIntegerProgram,
        row: FloatArray,
        feature_options: list[FeatureOptions],
        max_cost: float,
    ) -> ModelEncoding:
        """Add the network to `program`, for changes to `row` that cost at most `max_cost`."""
        domain = self._domain
        constant = self._layers[0][1].astype(float)
        terms = []
        one_hot_variables = []
        for options in feature_options:
            columns = options.transformed[:, self._feature_ids == options.feature_id]
            effects = columns @ self._get_input_weights(options.feature_id)
            constant = constant + effects[0]
            effects = effects - effects[0]
            one_hot = [program.add_variable(0, 1, cost, is_integer=True) for cost in options.costs]
            program.add_constraint(one_hot, np.ones(len(effects)), 1, 1)
            one_hot_variables.append(one_hot)
            terms.append(_FeatureTerms(one_hot, effects, effects, options.costs))
        bounds = np.array(domain.constraints.compute_bounds(row))
        scales = domain.distance.scales
        is_integer = domain.constraints.is_integer
        change_variables = {}
        for feature_id, (slopes, intercepts) in self._affine_maps.items():
            if not domain.has_finite_value(feature_id, row):
                continue
            index = domain.get_column_indices(feature_id)[0]
            limits = ((bounds[:, index] - row[index]) / scales[index]).clip(-max_cost, max_cost)
            increase = program.add_variable(max(limits[0], 0), max(limits[1], 0), cost=1)
            decrease = program.add_variable(max(-limits[1], 0), max(-limits[0], 0), cost=1)
            if is_integer[index]:
                _require_integer(
                    program, increase, decrease, scales[index], row[index], bounds[:, index]
                )
            change_variables[index] = (increase, decrease)
            constant = constant + intercepts + slopes * row[index]
            scaled_slopes = slopes * scales[index]
            weights = np.array([scaled_slopes, -scaled_slopes])
            effects = np.outer(limits, scaled_slopes)
            terms.append(_FeatureTerms([increase, decrease], weights, effects, abs(limits)))

        def decode_row(values: FloatArray) -> FloatArray:
            result = row.copy()
            for options, one_hot in zip(feature_options, one_hot_variables, strict=True):
                result[options.column_indices] = options.values[values[one_hot].argmax()]
            for index, (increase, decrease) in change_variables.items():
                change = values[increase] - values[decrease]
                if abs(change) > 1e-9:
                    value = row[index] + change * scales[index]
                    value = round(value) if is_integer[index] else value
                    result[index] = np.clip(value, *bounds[:, index])
            return result

        variables, weights, constant = self._encode_layers(program, terms, constant, max_cost)
        binary_variables = None if change_variables else np.concatenate(one_hot_variables)
        return ModelEncoding(variables, weights, constant, decode_row, binary_variables)

    def _encode_layers(
        self,
        program: MixedIntegerProgram,
        terms: list[_FeatureTerms],
        constant: FloatArray,
        max_cost: float,
    ) -> tuple[IntArray, FloatArray, FloatArray]:
        """Add the hidden units, and return the variables, weights and constant of the scores."""
        variables = np.concatenate([term.variables for term in terms])
        weights = np.concatenate([term.weights for term in terms])
        low = constant + sum(term.extreme_effects.min(axis=0) for term in terms)
        high = constant + sum(term.extreme_effects.max(axis=0) for term in terms)
        # Each feature's largest effect on each unit per unit of cost, which `max_cost` turns into
        # a bound around `center`.
        rates = np.array(
            [
                (abs(term.extreme_effects) / term.extreme_costs.clip(min=1e-12)[:, None]).max(0)
                for term in terms
            ]
        )
        center = constant
        for layer_weights, biases in self._layers[1:]:
            if max_cost < np.inf:
                radius = max_cost * rates.max(axis=0)
                low = np.maximum(low, center - radius)
                high = np.minimum(high, center + radius)
            units = zip(weights.T, constant, low, high, strict=True)
            variables = np.array([_add_relu(program, variables, *unit) for unit in units])
            weights = layer_weights
            constant = biases
            rates = (rates * (high > 0)) @ abs(weights)
            center = center.clip(min=0) @ weights + biases
            extremes = np.array([low, high]).clip(min=0)[..., None] * weights
            low = extremes.min(axis=0).sum(axis=0) + biases
            high = extremes.max(axis=0).sum(axis=0) + biases
        return variables, weights, constant

    def _get_input_weights(self, feature_id: int) -> FloatArray:
        """Return the first layer's weights for a feature's transformed columns."""
        return self._layers[0][0][self._feature_ids == feature_id].astype(float)


def _require_integer(
    program: MixedIntegerProgram,
    increase: int,
    decrease: int,
    scale: float,
    original: float,
    bounds: FloatArray,
) -> None:
    """Require `original + scale * (increase - decrease)` to be an integer or equal `original`."""
    low, high = bounds - np.floor(original)
    offset = program.add_variable(min(np.ceil(low), 0), max(np.floor(high), 0), is_integer=True)
    is_integral = program.add_variable(int(original % 1 == 0), 1, is_integer=True)
    program.add_constraint(
        [increase, decrease, offset, is_integral], [scale, -scale, -1, original % 1], 0, 0
    )
    program.add_constraint([offset, is_integral], [1, -np.ceil(low)], 0, np.inf)
    program.add_constraint([offset, is_integral], [1, -np.floor(high)], -np.inf, 0)


def _add_relu(
    program: MixedIntegerProgram,
    variables: IntArray,
    weights: FloatArray,
    bias: float,
    low: float,
    high: float,
) -> int:
    """Add a variable for the ReLU of `values[variables] @ weights + bias`, in [low, high]."""
    low = low - BIG_M_PADDING
    high = high + BIG_M_PADDING
    output = program.add_variable(0, max(high, 0))
    if high > 0:
        upper_bound = bias if low >= 0 else np.inf
        program.add_constraint([*variables, output], [*-weights, 1], bias, upper_bound)
    if low < 0 < high:
        is_active = program.add_variable(is_integer=True)
        program.add_constraint([output, is_active], [1, -high], -np.inf, 0)
        program.add_constraint(
            [*variables, output, is_active], [*-weights, 1, -low], -np.inf, bias - low
        )
    return output
