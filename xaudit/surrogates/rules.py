"""Decision trees and rule lists. On one-hot labels, squared error equals Gini impurity."""

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.errors import NotApplicableError
from xaudit.interpretable.conditions import Rule, compute_rule_outputs, find_first_matches
from xaudit.interpretable.rule_induction import induce_rules
from xaudit.interpretable.training_set import TrainingSet
from xaudit.surrogates.base import InterpretableModel
from xaudit.surrogates.tree_rules import RuleExtractor

_MAX_CANDIDATE_LEAVES = 4  # limits a rule in a list to three conditions


class RuleList(InterpretableModel):
    """Ordered rules, each with the mean target of the training rows that match it first.

    Args:
        training_set: The data to compute the means from.
        rules: Rules of which every row matches at least one.
    """

    instructions = "The first rule that a row meets gives its output."

    def __init__(self, training_set: TrainingSet, rules: list[Rule]) -> None:
        self.codec = training_set.codec
        self.rules = rules
        self.rule_outputs = compute_rule_outputs(training_set, rules)

    def predict(self, inputs: FloatArray) -> FloatArray:
        return self.rule_outputs[find_first_matches(self.rules, inputs)]

    def format_rules(self) -> list[tuple[str, FloatArray]]:
        texts = [rule.format_text(self.codec) for rule in self.rules]
        return list(zip(texts, self.rule_outputs, strict=True))

    @property
    def rule_count(self) -> int:
        return len(self.rules)

    @property
    def column_indices(self) -> set[int]:
        return {index for rule in self.rules for index in rule.column_indices}


def fit_tree(training_set: TrainingSet, max_leaves: int) -> RuleList:
    """Fit a decision tree, and return it as one rule per leaf.

    Args:
        training_set: The inputs and targets to fit.
        max_leaves: The maximum number of leaves.

    Returns:
        Mutually exclusive rules.
    """
    row_count = len(training_set.inputs)
    min_leaf_rows = int(np.clip(row_count // (10 * max_leaves), 1, 10))
    nodes = RuleExtractor(training_set).extract_nodes(
        np.arange(row_count), training_set.targets, max_leaves, min_leaf_rows
    )
    return RuleList(training_set, [node.rule for node in nodes if node.is_leaf])


def fit_rule_list(training_set: TrainingSet, max_rules: int, is_falling: bool = False) -> RuleList:
    """Fit a list of at most `max_rules` rules, including the default, by sequential covering.

    Each rule is the best leaf of a small tree on the rows that no earlier rule matches.

    Args:
        training_set: The inputs and targets to fit.
        max_rules: The maximum number of rules.
        is_falling: Select the best node among those for which the last output is nonincreasing.

    Returns:
        Ordered rules, of which the last matches every row.
    """
    extractor = RuleExtractor(training_set)
    uncovered_indices = np.arange(len(training_set.inputs))
    min_leaf_rows = int(np.clip(len(uncovered_indices) // 50, 2, 20))
    previous_output = np.inf
    rules: list[Rule] = []
    while len(rules) < max_rules - 1:
        inputs = training_set.inputs[uncovered_indices]
        targets = training_set.targets[uncovered_indices]
        target_mean = targets.mean(axis=0)
        nodes = extractor.extract_nodes(
            uncovered_indices, targets, _MAX_CANDIDATE_LEAVES, min_leaf_rows
        )
        candidates = []
        for rule, is_leaf in nodes[1:]:
            matches = rule.match_rows(inputs)
            output = training_set.average_targets(targets[matches])[-1]
            default_output = training_set.average_targets(targets[~matches])[-1]
            is_eligible = default_output < output <= previous_output if is_falling else is_leaf
            if is_eligible:
                gain = matches.sum() * ((targets[matches].mean(axis=0) - target_mean) ** 2).sum()
                candidates.append((gain, rule, matches, output))
        if not candidates:
            break
        _, rule, matches, previous_output = max(candidates, key=lambda candidate: candidate[0])
        rules.append(rule)
        uncovered_indices = uncovered_indices[~matches]
    return RuleList(training_set, [*rules, Rule()])


def fit_falling_rule_list(training_set: TrainingSet, max_rules: int) -> RuleList:
    """Fit a rule list whose value, or second class's output, is nonincreasing from rule to rule.

    Args:
        training_set: The inputs and targets of a regression or of two classes.
        max_rules: The maximum number of rules, including the default.

    Returns:
        Ordered rules, of which the last matches every row.
    """
    class_count = training_set.targets.shape[1]
    if class_count > 2:
        raise NotApplicableError(
            "A falling rule list needs two classes or a regression, but the model has "
            f"{class_count} classes. Use a rule list instead."
        )
    return fit_rule_list(training_set, max_rules, is_falling=True)


def fit_ripper(training_set: TrainingSet, _model_size: int) -> RuleList:
    """Fit RIPPER, which chooses its own number of rules by description length.

    Args:
        training_set: The inputs and labels of a classification.
        _model_size: Ignored.

    Returns:
        Ordered rules, of which the last matches every row.
    """
    if not training_set.is_classification:
        raise NotApplicableError(
            "RIPPER needs class labels, but the model is a regression. Use a rule list instead."
        )
    return RuleList(training_set, induce_rules(training_set))
