"""The families of interpretable models, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xaudit.errors import InputError
from xaudit.interpretable.training_set import TrainingSet
from xaudit.surrogates import additive, external, formula, networks, rules, score_card
from xaudit.surrogates.base import InterpretableModel
from xaudit.validation import build_unknown_error


@dataclass(frozen=True)
class Family:
    """A type of interpretable model.

    Attributes:
        fit: Fits a model to a training set, given a model size: its maximum number of leaves,
            rules or terms.
        model_sizes: The model sizes that a challenger is cross-validated at, increasing.
        is_default: Whether the family is a default challenger.
        has_proxy: Whether the method `<name>_proxy` fits the family to a model's outputs.
    """

    fit: Callable[[TrainingSet, int], InterpretableModel]
    model_sizes: tuple[int, ...]
    is_default: bool = False
    has_proxy: bool = True

    @property
    def default_size(self) -> int:
        """The median model size, which is a proxy's default."""
        return self.model_sizes[len(self.model_sizes) // 2]


FAMILIES = {
    "tree": Family(rules.fit_tree, (4, 8, 16), is_default=True),
    "rule_list": Family(rules.fit_rule_list, (3, 6, 12), is_default=True),
    "sparse_linear": Family(additive.fit_sparse_linear, (4, 8, 16), is_default=True),
    "sparse_additive": Family(additive.fit_sparse_additive, (3, 6, 12), is_default=True),
    "falling_rule_list": Family(rules.fit_falling_rule_list, (3, 6, 12)),
    "ripper": Family(rules.fit_ripper, (1,), has_proxy=False),
    "rulefit": Family(additive.fit_rulefit, (5, 10, 20)),
    "score_card": Family(score_card.fit_score_card, (3, 5)),
    "additive": Family(additive.fit_additive, (40,)),
    "additive_pairs": Family(additive.fit_additive_pairs, (5, 10, 20)),
    "formula": Family(formula.fit_formula, (5,), has_proxy=False),
    "neural_additive": Family(networks.fit_neural_additive, (40,)),
    "sparse_input_network": Family(networks.fit_sparse_input_network, (8, 40)),
    "varying_coefficient": Family(networks.fit_varying_coefficient, (40,)),
    "ebm": Family(external.fit_ebm, (5,)),
}


def resolve_family(source: Any) -> Family:
    """Look up a family by name, or build one from the user's estimator.

    Args:
        source: A key of `FAMILIES`, or an instance of a scikit-learn estimator.

    Returns:
        The family. That of an estimator fits clones of it and ignores the model size.
    """
    if isinstance(source, str):
        if source not in FAMILIES:
            raise build_unknown_error("challenger", source, FAMILIES)
        return FAMILIES[source]
    if isinstance(source, type) or not hasattr(source, "get_params"):
        raise InputError(
            "A challenger or proxy must be a name or an instance of a scikit-learn estimator, not "
            f"{source!r}. Pass, for example, 'tree' or DecisionTreeRegressor()."
        )
    return Family(lambda training_set, _: external.ExternalModel(source, training_set), (1,))
