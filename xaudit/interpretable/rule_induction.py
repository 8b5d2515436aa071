"""RIPPER (Cohen, 1995): rules are grown, pruned, and then optimized by description length."""

from collections.abc import Sequence
from functools import reduce
from math import lgamma, log, log2
from operator import and_

import numpy as np

from xaudit.arrays import BoolArray
from xaudit.interpretable.conditions import Condition, Rule, SplitCandidates
from xaudit.interpretable.training_set import TrainingSet
from xaudit.random_state import create_rng

DEFAULT_PASS_COUNT = 2

_MAX_EXCESS_BITS = 64  # over the shortest description length so far
_REDUNDANCY_FACTOR = 0.5  # discounts a rule's bits, because many conditions are near-duplicates
_PRUNING_DIVISOR = 3  # one row in three is for pruning


def induce_rules(training_set: TrainingSet, pass_count: int = DEFAULT_PASS_COUNT) -> list[Rule]:
    """Induce rules for each class from the rarest on, and leave the most frequent as the default.

    Args:
        training_set: Encoded rows with one-hot labels.
        pass_count: The number of optimization passes for each class.

    Returns:
        Ordered rules, of which the last matches every row.
    """
    rng = create_rng(training_set.seed, "ripper")
    splits = SplitCandidates(training_set)
    is_uncovered = np.ones(len(training_set.inputs), dtype=bool)
    rules: list[Rule] = []
    for class_index in np.argsort(training_set.targets.sum(axis=0), kind="stable")[:-1]:
        learner = RuleSetLearner(training_set, splits, is_uncovered, class_index, rng)
        class_rules = learner.add_rules([])
        for _ in range(pass_count):
            class_rules = learner.add_rules(learner.optimize_rules(class_rules))
        for rule in class_rules:
            rules.append(reduce(and_, rule.conditions, Rule()))  # drops the implied conditions
            is_uncovered &= ~rule.match_rows(training_set.inputs)
    return [*rules, Rule()]


class RuleSetLearner:
    """Learns the rules that separate one class from the others.

    Args:
        training_set: All training rows.
        splits: The candidate conditions on those rows.
        row_mask: The rows to learn from, to which all other masks refer.
        class_index: The positive class.
        rng: Source of the splits into growing and pruning rows.
    """

    def __init__(
        self,
        training_set: TrainingSet,
        splits: SplitCandidates,
        row_mask: BoolArray,
        class_index: int,
        rng: np.random.Generator,
    ) -> None:
        self._inputs = training_set.inputs[row_mask]
        self._is_positive = training_set.targets[row_mask, class_index] == 1
        self._splits = splits
        self._ranks = splits.ranks[:, row_mask]
        self._sorted_row_indices = np.argsort(self._ranks, axis=1, kind="stable")
        self._condition_count = 2 * int(splits.ranks.max(axis=1).sum())
        self._rng = rng
        self._matches_by_rule: dict[Rule, BoolArray] = {}

    def add_rules(self, rules: list[Rule]) -> list[Rule]:
        """Append rules for the uncovered positive rows (IREP*), then delete the redundant ones."""
        min_length = self.compute_description_length(rules)
        is_uncovered = ~self._match_any(rules)
        while (is_uncovered & self._is_positive).any():
            growing_mask, pruning_mask = self._split_rows(is_uncovered)
            prefixes = self._grow_rule(Rule(), growing_mask)[1:]
            if not prefixes:
                break
            rule = max(prefixes, key=lambda prefix: self._estimate_precision(prefix, pruning_mask))
            length = self.compute_description_length([*rules, rule])
            min_length = min(min_length, length)
            is_inaccurate = self._estimate_precision(rule, is_uncovered) <= 0.5
            if is_inaccurate or length > min_length + _MAX_EXCESS_BITS:
                break
            rules = [*rules, rule]
            is_uncovered &= ~self._match_rows(rule)
        for index in reversed(range(len(rules))):
            others = rules[:index] + rules[index + 1 :]
            rules = min(others, rules, key=self.compute_description_length)
        return rules

    def optimize_rules(self, rules: list[Rule]) -> list[Rule]:
        """Exchange each rule for a replacement or a revision, if that shortens the description."""
        for index in range(len(rules)):
            before, rule, after = rules[:index], rules[index], rules[index + 1 :]
            # Only the rows that no other rule covers affect the rule set's error count.
            growing_mask, pruning_mask = self._split_rows(~self._match_any(before + after))
            variants = [rules]
            for initial_rule in (Rule(), rule):
                if prefixes := self._grow_rule(initial_rule, growing_mask)[1:]:
                    is_error = [self._match_rows(item) != self._is_positive for item in prefixes]
                    error_counts = np.count_nonzero(is_error & pruning_mask, axis=1)
                    variants.append([*before, prefixes[error_counts.argmin()], *after])
            rules = min(variants, key=self.compute_description_length)
        return rules

    def compute_description_length(self, rules: Sequence[Rule]) -> float:
        """Count the bits that encode the rules, their false positives and false negatives."""
        is_covered = self._match_any(rules)
        is_error = is_covered != self._is_positive
        bit_count = sum(
            _count_subset_bits(int(mask.sum()), int((mask & is_error).sum()))
            for mask in (is_covered, ~is_covered)
        )
        for rule in rules:
            length = len(rule.conditions)
            rule_bits = log2(length + 1) + _count_subset_bits(self._condition_count, length)
            bit_count += _REDUNDANCY_FACTOR * rule_bits
        return bit_count

    def _grow_rule(self, rule: Rule, growing_mask: BoolArray) -> list[Rule]:
        """Add conditions while one gains information, and return all prefixes, shortest first."""
        while condition := self._find_best_condition(growing_mask & self._match_rows(rule)):
            rule = Rule((*rule.conditions, condition))
        return [Rule(rule.conditions[:length]) for length in range(len(rule.conditions) + 1)]

    def _find_best_condition(self, mask: BoolArray) -> Condition | None:
        """Find the condition with the highest positive FOIL gain on the rows under `mask`."""
        row_count = int(mask.sum())
        positive_count = int((mask & self._is_positive).sum())
        if positive_count in (0, row_count):
            return None
        row_indices = self._sorted_row_indices[mask[self._sorted_row_indices]].reshape(
            -1, row_count
        )
        ranks = np.take_along_axis(self._ranks, row_indices, axis=1)
        feature_indices, positions = np.nonzero(ranks[:, 1:] != ranks[:, :-1])
        left_positives = self._is_positive[row_indices].cumsum(axis=1)[feature_indices, positions]
        # Shape (2, threshold_count): the rows up to each threshold, and those above it.
        positive_counts = np.array([left_positives, positive_count - left_positives])
        row_counts = np.array([positions + 1, row_count - positions - 1])
        precision_ratios = positive_counts.clip(min=1) * row_count / (row_counts * positive_count)
        gains = positive_counts * np.log(precision_ratios)
        if gains.max(initial=0) <= 0:
            return None
        is_above, index = divmod(gains.argmax(), len(positions))
        feature_index = feature_indices[index]
        middle_rank = int(ranks[feature_index, positions[index] : positions[index] + 2].mean())
        condition = self._splits.build_condition(feature_index, middle_rank)
        return ~condition if is_above else condition

    def _split_rows(self, mask: BoolArray) -> tuple[BoolArray, BoolArray]:
        """Split the rows under `mask` into growing and pruning rows, stratified by label."""
        pruning_mask = np.zeros_like(mask)
        for stratum in (mask & self._is_positive, mask & ~self._is_positive):
            row_indices = self._rng.permutation(np.flatnonzero(stratum))
            pruning_mask[row_indices[: len(row_indices) // _PRUNING_DIVISOR]] = True
        return mask & ~pruning_mask, pruning_mask

    def _estimate_precision(self, rule: Rule, mask: BoolArray) -> float:
        """Return Laplace's estimate of the rule's precision on the rows under `mask`."""
        labels = self._is_positive[mask & self._match_rows(rule)]
        return (labels.sum() + 1) / (len(labels) + 2)

    def _match_rows(self, rule: Rule) -> BoolArray:
        if rule not in self._matches_by_rule:
            self._matches_by_rule[rule] = rule.match_rows(self._inputs)
        return self._matches_by_rule[rule]

    def _match_any(self, rules: Sequence[Rule]) -> BoolArray:
        return reduce(np.logical_or, map(self._match_rows, rules), np.zeros_like(self._is_positive))


def _count_subset_bits(set_size: int, subset_size: int) -> float:
    """Return the binary logarithm of the binomial coefficient."""
    complement_size = set_size - subset_size
    return (lgamma(set_size + 1) - lgamma(subset_size + 1) - lgamma(complement_size + 1)) / log(2)
