"""The flow encoding of a tree ensemble: one unit of flow runs from each root to one leaf.

A set of a feature's options is a bitset, in which bit k is the option with the k-th lowest cost.
"""

from functools import cache
from itertools import pairwise

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.counterfactuals.milp.domain import FeatureOptions, ValueDomain
from xaudit.counterfactuals.milp.program import MixedIntegerProgram, ModelEncoding
from xaudit.models.base import ModelAdapter
from xaudit.models.trees.ensemble import TreeEnsemble

MAX_BISECTION_STEPS = 64

# One feature's splits: the transformed column, the threshold, and whether its minimum goes left.
type _Splits = tuple[IntArray, FloatArray, BoolArray]


class TreeEncoder:
    """Encodes a tree ensemble in a program.

    Args:
        model: The model's adapter.
        ensemble: Its trees, over the preprocessed inputs.

    Attributes:
        score_resolution: The smallest nonzero difference between two scores; 0 if unknown.
    """

    has_softmax = False

    def __init__(self, model: ModelAdapter, ensemble: TreeEnsemble) -> None:
        self._split = model.preprocessing_split
        self._ensemble = ensemble
        self._feature_ids = self._split.get_feature_ids(model.codec.feature_mask)
        self._output_trees = list(map(ensemble.get_output_trees, range(ensemble.output_count)))
        # With pure leaves a score is a vote count, which the model sums without rounding errors.
        self.score_resolution = 0.0
        if model.output_spec.scale == "probability":
            resolution = 1 / (16 * len(ensemble.roots))
            is_leaf = ensemble.nodes.left < 0
            votes = np.array([values[is_leaf] for _, values in self._output_trees]) / resolution
            if np.abs(votes - votes.round()).max() < 1e-12:
                self.score_resolution = resolution

    def transform_inputs(self, inputs: FloatArray) -> FloatArray:
        """Return the (row_count, transformed_count) values that the splits compare."""
        return self._ensemble.to_matrix(self._split.transform(inputs))

    def predict_scores(self, inputs: FloatArray) -> FloatArray:
        """Return the (row_count, output_count) sums of leaf values."""
        return self._ensemble.predict(self._split.transform(inputs))

    def prepare_domain(self, domain: ValueDomain) -> None:
        """Replace each interval by the two values around each of its feature's splits.

        They are found through the model's preprocessing, which accounts for scaling and for
        rounding to float32.
        """
        self._feature_ids = domain.convert_feature_ids(self._feature_ids)
        nodes = self._ensemble.nodes
        brackets: dict[int, FloatArray] = {}
        splits: dict[int, _Splits] = {}
        for feature_id, (values, transformed) in list(domain.intervals.items()):
            steps = np.diff(transformed[:, self._feature_ids == feature_id], axis=0)
            is_monotonic = ((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).all()
            node_feature_ids = self._feature_ids[nodes.column.clip(min=0)]
            uses_feature = (nodes.left >= 0) & (node_feature_ids == feature_id)
            if not is_monotonic or (nodes.category_set[uses_feature] >= 0).any():
                domain.enumerate_integers(feature_id, "monotonic")
                continue
            columns, thresholds = np.unique(
                [nodes.column[uses_feature], nodes.threshold[uses_feature]], axis=1
            )
            columns = columns.astype(int)
            is_min_left, is_max_left = transformed[[0, -1]][:, columns] <= thresholds
            is_inside = is_min_left != is_max_left
            splits[feature_id] = (columns[is_inside], thresholds[is_inside], is_min_left[is_inside])
            brackets[feature_id] = np.tile(values[[0, -1]], (is_inside.sum(), 1))
        _bisect_splits(domain, splits, brackets)
        constraints = domain.constraints
        for feature_id, pairs in brackets.items():
            index = domain.get_column_indices(feature_id)[0]
            values = np.array([*pairs.ravel(), constraints.low[index], constraints.high[index]])
            values = values[np.isfinite(values)]
            if domain.is_integer(feature_id):  # a row's fractional value can bound the interval
                values = np.concatenate([np.floor(values), np.ceil(values)])
            domain.discretize_interval(feature_id, values)

    def encode_model(
        self,
        program: MixedIntegerProgram,
        row: FloatArray,
        feature_options: list[FeatureOptions],
        max_cost: float,
    ) -> ModelEncoding:
        """Add to `program` the leaves that `row` can reach at a cost of at most `max_cost`."""
        encodings = {
            options.feature_id: _OrderEncoding(program, options) for options in feature_options
        }
        nodes = self._ensemble.nodes
        unit_flow = program.add_variable(1, 1)

        @cache
        def compute_left_bitset(
            column: int, threshold: float, missing_left: bool, category_set: int
        ) -> int:
            values = encodings[self._feature_ids[column]].options.transformed[:, column]
            is_left = values <= threshold
            if category_set >= 0:
                is_left = np.isin(values, np.flatnonzero(nodes.members[category_set]))
            is_left = np.where(np.isnan(values), missing_left, is_left)
            return int.from_bytes(np.packbits(is_left, bitorder="little").tobytes(), "little")

        split_fields = (nodes.column, nodes.threshold, nodes.missing_left, nodes.category_set)
        min_cost = sum(options.costs[0] for options in feature_options)
        leaves: list[tuple[int, int, int]] = []
        for root in self._ensemble.roots.tolist():
            program.check_deadline()
            # A node, its flow variable, the options that reach it by feature, and their cost.
            stack: list[tuple[int, int, dict[int, int], float]] = [(root, unit_flow, {}, min_cost)]
            while stack:
                node, flow, bitsets, cost = stack.pop()
                if nodes.left[node] < 0:
                    leaves.append((root, node, flow))
                    continue
                feature_id = self._feature_ids[nodes.column[node]]
                encoding = encodings[feature_id]
                bitset = bitsets.get(feature_id, encoding.full_bitset)
                left_bitset = compute_left_bitset(*(field[node] for field in split_fields))
                other_cost = cost - encoding.get_min_cost(bitset)
                branches = [
                    (child, subset, other_cost + encoding.get_min_cost(subset))
                    for child, subset in (
                        (nodes.left[node], bitset & left_bitset),
                        (nodes.right[node], bitset & ~left_bitset),
                    )
                    if subset
                ]
                branches = [branch for branch in branches if branch[2] <= max_cost]
                flows = [flow]
                if len(branches) != 1:
                    flows = [program.add_variable() for _ in branches]
                    program.add_constraint([flow, *flows], [-1] + [1] * len(flows), 0, 0)
                for (child, subset, child_cost), child_flow in zip(branches, flows, strict=True):
                    if subset != bitset:
                        encoding.restrict_flow(child_flow, subset)
                    stack.append((child, child_flow, bitsets | {feature_id: subset}, child_cost))

        def decode_row(values: FloatArray) -> FloatArray:
            result = row.copy()
            for encoding in encodings.values():
                result[encoding.options.column_indices] = encoding.decode_option(values)
            return result

        leaf_roots, leaf_nodes, variables = np.array(leaves, dtype=int).reshape(-1, 3).T
        weights = np.column_stack(
            [
                values[leaf_nodes] * np.isin(leaf_roots, roots)
                for roots, values in self._output_trees
            ]
        )
        constant = np.zeros(weights.shape[1])
        return ModelEncoding(variables, weights, constant, decode_row, np.unique(variables))


def _bisect_splits(
    domain: ValueDomain, splits: dict[int, _Splits], brackets: dict[int, FloatArray]
) -> None:
    """Narrow each feature's (split_count, 2) brackets, in place, to adjacent values."""
    for _ in range(MAX_BISECTION_STEPS):
        midpoints = {}
        has_converged = True
        for feature_id, pairs in brackets.items():
            values = pairs.mean(axis=1, keepdims=True)
            values = np.floor(values) if domain.is_integer(feature_id) else values
            midpoints[feature_id] = np.maximum(values, pairs[:, :1])
            has_converged &= not (midpoints[feature_id] != pairs).all(axis=1).any()
        if has_converged:
            return
        for feature_id, (_, transformed) in domain.transform_values(midpoints).items():
            columns, thresholds, is_min_left = splits[feature_id]
            split_indices = np.arange(len(columns))
            is_above = (transformed[split_indices, columns] <= thresholds) != is_min_left
            brackets[feature_id][split_indices, is_above.astype(int)] = midpoints[feature_id][:, 0]


class _OrderEncoding:
    """A feature's options, sorted by value. Variable k is 1 if option k or a later one is chosen.

    A numeric split then depends on one variable, however many options lie on either side.
    """

    def __init__(self, program: MixedIntegerProgram, options: FeatureOptions) -> None:
        self.options = options
        self.full_bitset = (1 << len(options.values)) - 1
        self._program = program
        self._order = np.argsort(options.values[:, 0], kind="stable")
        cost_increments = np.diff(options.costs[self._order], prepend=0)
        self._variables = np.array(
            [
                program.add_variable(int(rank == 0), 1, increment, is_integer=True)
                for rank, increment in enumerate(cost_increments)
            ]
        )
        for pair in pairwise(self._variables):
            program.add_constraint(pair, (1, -1), 0, np.inf)
        self._indicator_terms: dict[int, tuple[list[int], list[int]]] = {}

    def get_min_cost(self, bitset: int) -> float:
        """Return the lowest cost of an option in a nonempty bitset."""
        return self.options.costs[(bitset & -bitset).bit_length() - 1]

    def restrict_flow(self, flow: int, bitset: int) -> None:
        """Require the variable `flow` to be 0 unless an option in `bitset` is chosen."""
        if bitset not in self._indicator_terms:
            signs = np.diff([bitset >> bit & 1 for bit in self._order.tolist()], prepend=0)
            is_used = signs != 0
            terms = (self._variables[is_used].tolist(), signs[is_used].tolist())
            self._indicator_terms[bitset] = terms
        variables, weights = self._indicator_terms[bitset]
        self._program.add_constraint([flow, *variables], [-1, *weights], 0, np.inf)

    def decode_option(self, values: FloatArray) -> FloatArray:
        """Return the (column_count,) values of the option that a solution chooses."""
        return self.options.values[self._order[(values[self._variables] > 0.5).sum() - 1]]
