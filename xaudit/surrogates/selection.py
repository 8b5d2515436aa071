"""Stepwise least-squares selection of terms, on one precomputed Gram matrix."""

from collections.abc import Sequence

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.interpretable.training_set import TrainingSet
from xaudit.surrogates.terms import Term

_MIN_GAIN = 5e-4  # as a fraction of the target variance
_JITTER = 1e-9
_MAX_SWAP_ROUNDS = 3


def select_terms[TermType: Term](
    training_set: TrainingSet,
    terms: Sequence[TermType],
    max_terms: int,
    penalties: FloatArray | float = 0,
    initial_terms: Sequence[TermType] = (),
) -> list[TermType]:
    """Select terms by forward selection with swaps.

    Args:
        training_set: The data to fit.
        terms: The candidates.
        max_terms: Maximum number of terms to select.
        penalties: Fractions of the target variance; one value, or shape (len(terms),).
        initial_terms: The candidates that the search starts with.

    Returns:
        Terms that each explain more variance than their AIC penalty plus their entry in
        `penalties`.
    """
    if not terms or not np.ptp(training_set.targets, axis=0).any():
        return []
    search = _StepwiseSearch(training_set, terms, penalties)
    selected = [terms.index(term) for term in initial_terms]
    for _ in range(_MAX_SWAP_ROUNDS):
        previous = list(selected)
        while len(selected) < max_terms:
            addition = search.find_best_addition(selected)
            if not addition:
                break
            selected += addition
        for term_index in list(selected):  # a later term can make an earlier one suboptimal
            position = selected.index(term_index)
            others = selected[:position] + selected[position + 1 :]
            selected[position : position + 1] = search.find_best_addition(others)
        if selected == previous:
            break
    return [terms[term_index] for term_index in selected]


class _StepwiseSearch:
    """The Gram matrix of the candidates' standardized bases, and their products with targets."""

    def __init__(
        self, training_set: TrainingSet, terms: Sequence[Term], penalties: FloatArray | float
    ) -> None:
        bases = [term.compute_basis(training_set.inputs) for term in terms]
        self.row_count = len(training_set.inputs)
        self.penalties = penalties
        self.basis_counts = np.array([term_basis.shape[1] for term_basis in bases])
        # Terms are padded to one width with index -1, a column of zeros, for one batched solve.
        basis = np.hstack([*bases, np.zeros((self.row_count, 1))])
        offsets = np.arange(self.basis_counts.max())
        starts = self.basis_counts.cumsum() - self.basis_counts
        is_padding = offsets >= self.basis_counts[:, None]
        self.basis_indices = np.where(is_padding, -1, starts[:, None] + offsets)
        is_varying = np.ptp(basis, axis=0) > 0
        basis -= basis.mean(axis=0)
        basis /= np.where(is_varying, np.linalg.norm(basis, axis=0), np.inf)
        targets = training_set.targets - training_set.targets.mean(axis=0)
        self.gram = basis.T @ basis
        self.moments = basis.T @ (targets / np.linalg.norm(targets))

    def find_best_addition(self, selected: list[int]) -> list[int]:
        """Return the index of the best term to add in a list, which is empty if none gains."""
        basis_indices = self.basis_indices
        active = basis_indices[selected].ravel()
        active = active[active >= 0]
        cross_gram = self.gram[active]
        active_gram = cross_gram[:, active]
        active_moments = self.moments[active]
        # Project the selected terms out of every candidate: the Schur complement.
        projections = _solve_regularized(active_gram, cross_gram)
        moments = (self.moments - projections.T @ active_moments)[basis_indices]
        gram = self.gram[basis_indices[:, :, None], basis_indices[:, None]]
        gram -= cross_gram.T[basis_indices] @ projections.T[basis_indices].transpose(0, 2, 1)
        gains = (moments * _solve_regularized(gram, moments)).sum(axis=(1, 2))
        unexplained = 1 - (active_moments * _solve_regularized(active_gram, active_moments)).sum()
        aic_penalties = 2 * self.basis_counts * unexplained / self.row_count
        gains -= aic_penalties + self.penalties
        gains[selected] = -np.inf
        return [int(gains.argmax())] if gains.max() > _MIN_GAIN else []


def _solve_regularized(gram: FloatArray, moments: FloatArray) -> FloatArray:
    """Solve normal equations of shape (..., n, n) that may be singular."""
    return np.linalg.solve(gram + _JITTER * np.eye(gram.shape[-1]), moments)
