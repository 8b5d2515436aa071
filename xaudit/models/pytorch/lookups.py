"""The input elements that index a module's embeddings, and calls that replace those lookups."""

from collections.abc import Callable
from itertools import pairwise, starmap
from math import ceil, log2
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from xaudit.arrays import BoolArray, FloatArray, IntArray, to_numpy
from xaudit.errors import InputError

type Forward = Callable[[Tensor], Tensor]

_BAG_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}
_MIN_RELATIVE_TOLERANCE = 1e-4


class Lookup(NamedTuple):
    """One call of an embedding, some of whose indices each follow one input element.

    Attributes:
        row_axis: The axis of the indices that holds the rows.
        positions: Those indices' positions among a row's flattened indices.
        element_indices: The input element at each of `positions`.
        dimension: The length of one embedding.
    """

    row_axis: int
    positions: IntArray
    element_indices: IntArray
    dimension: int


class _LookupMode(TorchFunctionMode):
    """Replaces each embedding lookup by `look_up(call_index, indices, compute_embeddings)`."""

    def __init__(self, look_up: Callable[[int, Tensor, Forward], Tensor]) -> None:
        super().__init__()
        self._look_up = look_up
        self._call_count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_plain_bag = func is functional.embedding_bag and all(
            kwargs.get(name) is None for name in ("offsets", "per_sample_weights", "padding_idx")
        )
        if func is not functional.embedding and not is_plain_bag:
            return func(*args, **kwargs)
        options = {name: kwargs[name] for name in ("max_norm", "norm_type")}
        self._call_count += 1
        embeddings = self._look_up(
            self._call_count - 1,
            args[0],
            lambda indices: functional.embedding(indices, args[1], **options),
        )
        return _BAG_REDUCTIONS[kwargs["mode"]](embeddings, 1) if is_plain_bag else embeddings


def find_lookups(
    forward: Callable[[FloatArray], Tensor], row: FloatArray, is_candidate: BoolArray
) -> dict[int, Lookup]:
    """Find which element each index follows, with two probes per bit of the candidates' count.

    Args:
        forward: Calls the module on encoded rows.
        row: A valid encoded row, of shape (element_count,).
        is_candidate: Whether each element may be an index.

    Returns:
        The lookups that follow a candidate, by their order in a forward pass.
    """
    candidates = np.flatnonzero(is_candidate)
    bit_values = 2 ** np.arange(ceil(log2(len(candidates) + 1)))
    has_bit = (np.arange(len(candidates)) & bit_values[:, None]) > 0
    probes = np.tile(row, (1 + 2 * len(bit_values), 1))
    probes[1:, candidates] += np.r_[has_bit, ~has_bit] * np.where(row[candidates] > 0, -1, 1)
    lookups = {}

    def decode_lookup(call_index: int, indices: Tensor, compute_embeddings: Forward) -> Tensor:
        embeddings = compute_embeddings(torch.zeros_like(indices))  # a probe may be out of range
        for row_axis in np.flatnonzero(np.array(indices.shape) % len(probes) == 0).tolist():
            index_rows = to_numpy(indices.movedim(row_axis, 0).reshape(len(probes), -1))
            with_bit, without_bit = np.split(index_rows[1:] != index_rows[0], 2)
            codes = bit_values @ with_bit
            is_followed = (with_bit != without_bit).all(axis=0) & (codes < len(candidates))
            if is_followed.any():
                lookups[call_index] = Lookup(
                    row_axis,
                    np.flatnonzero(is_followed),
                    candidates[codes[is_followed]],
                    embeddings.shape[-1],
                )
                break
        return embeddings

    with torch.no_grad(), _LookupMode(decode_lookup):
        forward(probes)
    return lookups


class IndexEmbedding:
    """Rows in which each index is replaced by the embeddings that it looks up.

    An embedded row holds the other elements in their order, followed by the embeddings.

    Args:
        lookups: The result of `find_lookups`.
        row: A valid encoded row. The module receives its indices, whose lookups are replaced.

    Attributes:
        is_index: Whether each element of an encoded row is replaced.
        element_indices: The element of an encoded row that each embedded element comes from.
    """

    def __init__(self, lookups: dict[int, Lookup], row: FloatArray) -> None:
        self._lookups = lookups
        self._row = row
        sources = [item.element_indices.repeat(item.dimension) for item in lookups.values()]
        self.is_index = np.isin(np.arange(len(row)), np.concatenate(sources))
        self._other_indices = np.flatnonzero(~self.is_index)
        self.element_indices = np.concatenate([self._other_indices, *sources])
        offsets = np.cumsum([len(self._other_indices), *map(len, sources)]).tolist()
        self._slices = dict(zip(lookups, starmap(slice, pairwise(offsets)), strict=True))

    def embed_batch(self, forward: Forward, inputs: Tensor) -> Tensor:
        """Embed a batch of encoded rows, and verify that the module's outputs stay the same."""
        columns = [inputs[:, self._other_indices]]

        def record_lookup(call_index: int, indices: Tensor, compute_embeddings: Forward) -> Tensor:
            embeddings = compute_embeddings(indices)
            if lookup := self._lookups.get(call_index):
                rows = _to_rows(embeddings, lookup, len(inputs))
                columns.append(rows[:, lookup.positions].flatten(1).to(inputs))
            return embeddings

        with torch.no_grad():
            with _LookupMode(record_lookup):
                expected = forward(inputs.clone())
            embedded = torch.cat(columns, dim=1)
            difference = (self.call_embedded(forward, embedded) - expected).abs().max()
        tolerance = max(_MIN_RELATIVE_TOLERANCE, 4 * torch.finfo(expected.dtype).eps)
        if difference > tolerance * expected.abs().max():
            raise InputError(
                f"The model's output changes by up to {difference:.3g} through a use of its "
                "indices other than an Embedding, such as a padding mask, which has no gradient. "
                "Pass the mask as a fixed input, or use 'shap' or 'lime'."
            )
        return embedded

    def call_embedded(self, forward: Forward, embedded: Tensor) -> Tensor:
        """Call `forward`, a function of encoded rows, differentiably on embedded rows."""
        row_count = len(embedded)

        def replace_lookup(call_index: int, indices: Tensor, compute_embeddings: Forward) -> Tensor:
            embeddings = compute_embeddings(indices)
            if (lookup := self._lookups.get(call_index)) is None:
                return embeddings
            values = embedded[:, self._slices[call_index]].to(embeddings.dtype)
            values = values.reshape(row_count, -1, lookup.dimension)
            rows = _overwrite(_to_rows(embeddings, lookup, row_count), lookup.positions, values)
            rows = rows.reshape(embeddings.movedim(lookup.row_axis, 0).shape)
            return rows.movedim(0, lookup.row_axis).contiguous()

        row = torch.tensor(self._row, dtype=embedded.dtype, device=embedded.device)
        others = embedded[:, : len(self._other_indices)]
        inputs = _overwrite(row.expand(row_count, -1), self._other_indices, others)
        with _LookupMode(replace_lookup):
            return forward(inputs)


def _to_rows(embeddings: Tensor, lookup: Lookup, row_count: int) -> Tensor:
    """Reshape a lookup's result to (row_count, position_count, dimension)."""
    return embeddings.movedim(lookup.row_axis, 0).reshape(row_count, -1, lookup.dimension)


def _overwrite(rows: Tensor, positions: IntArray, values: Tensor) -> Tensor:
    """Return `rows` with `values` at `positions` of axis 1, out of place."""
    order = np.arange(rows.shape[1])
    order[positions] = len(order) + np.arange(len(positions))
    return torch.cat([rows, values], dim=1)[:, order]
