"""Scoring of many token sequences, in which each shared prefix is computed once.

The sequences form a prefix tree, whose nodes pass through the model in depth-first order as one
long row. The attention mask lets a node see only its ancestors, and its position is its depth.
Between chunks of that row, the key-value cache keeps only the ancestors of the next node.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from xaudit.arrays import FloatArray, IntArray, iter_slices, to_numpy
from xaudit.models.pytorch.continuations import ScoredSequence, compute_log_probabilities
from xaudit.optional import import_optional

# In these, tokens interact only through attention that obeys a given mask and `position_ids`.
# A contract test compares each with its own forward pass.
TREE_MODEL_TYPES = (
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral"),
    *("mixtral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # others depend on the row's length
CPU_CHUNK_TOKENS = 384
GPU_CHUNK_TOKENS = 1024


class PrefixTree(NamedTuple):
    """Nodes in depth-first order, and the predictions to read from them.

    Attributes:
        token_ids: Each node's token, of shape (node_count,).
        depths: Each node's position in its sequences.
        stops: The index after each node's last descendant.
        readings: The node, the predicted token and the sequence's index, for each token of each
            continuation; shape (3, reading_count).
    """

    token_ids: IntArray
    depths: IntArray
    stops: IntArray
    readings: IntArray


def get_max_tree_length(module: Any) -> float:
    """Return the longest sequence that `score_prefix_tree` is exact for; 0 if it never is."""
    config = module.config
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [value for value in rope.values() if isinstance(value, dict)] or [rope]
    is_supported = (
        config.model_type in TREE_MODEL_TYPES
        and type(module).__module__.startswith("transformers.models.")
        and "cache" in inspect.signature(module.forward).parameters
        and config._attn_implementation in ("sdpa", "eager")
        and all(item.get("rope_type", "default") in _STATIC_ROPE_TYPES for item in ropes)
        # A hook may depend on a token's index in its row.
        and not any(map(_has_user_hooks, module.modules()))
    )
    return (getattr(config, "sliding_window", None) or np.inf) if is_supported else 0


def build_prefix_tree(sequences: Sequence[ScoredSequence]) -> PrefixTree:
    """Merge the tokens that the model reads in each sequence into a prefix tree."""
    rows = [sequence.input_ids for sequence in sequences]
    token_ids, depths, stops = np.empty((3, sum(map(len, rows))), dtype=np.int64)
    readings: list[Any] = []
    path = np.empty(0, dtype=np.int64)
    node_count = 0
    for index in sorted(range(len(rows)), key=rows.__getitem__):
        row = np.array(rows[index])
        overlap = min(len(row), len(path))
        shared_count = np.append(token_ids[path[:overlap]] == row[:overlap], False).argmin()
        new_nodes = node_count + np.arange(len(row) - shared_count)
        token_ids[new_nodes] = row[shared_count:]
        depths[new_nodes] = np.arange(shared_count, len(row))
        node_count += len(new_nodes)
        path = np.concatenate([path[:shared_count], new_nodes])
        stops[path] = node_count
        labels = sequences[index].continuation_ids
        readings.append([path[-len(labels) :], labels, [index] * len(labels)])
    nodes = slice(node_count)
    return PrefixTree(token_ids[nodes], depths[nodes], stops[nodes], np.hstack(readings))


@torch.no_grad()
def score_prefix_tree(
    module: Any, sequences: Sequence[ScoredSequence], device: torch.device
) -> FloatArray:
    """Return each continuation's log-probability, of shape (sequence_count,)."""
    tree = build_prefix_tree(sequences)
    scores = np.zeros(len(sequences))
    cache = import_optional("transformers", "text").DynamicCache()
    cached_nodes = np.empty(0, dtype=np.int64)
    chunk_size = CPU_CHUNK_TOKENS if device.type == "cpu" else GPU_CHUNK_TOKENS

    def upload(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=device)

    for chunk in iter_slices(len(tree.token_ids), chunk_size):
        nodes = np.arange(chunk.start, chunk.stop)
        keys = np.concatenate([cached_nodes, nodes])
        is_hidden = (keys > nodes[:, None]) | (tree.stops[keys] <= nodes[:, None])
        mask = torch.zeros(is_hidden.shape, dtype=module.dtype, device=device)
        mask.masked_fill_(upload(is_hidden), torch.finfo(module.dtype).min)
        is_read = (tree.readings[0] >= chunk.start) & (tree.readings[0] < chunk.stop)
        read_nodes, labels, sequence_indices = tree.readings[:, is_read]
        logit_nodes, logit_indices = np.unique(read_nodes, return_inverse=True)
        logits = module(
            input_ids=upload(tree.token_ids[None, chunk]),
            position_ids=upload(tree.depths[None, chunk]),
            attention_mask=mask[None, None],
            cache=cache,
            use_cache=True,
            logits_to_keep=upload(logit_nodes - chunk.start),
        ).logits[0]
        log_probabilities = compute_log_probabilities(logits)[upload(logit_indices), upload(labels)]
        np.add.at(scores, sequence_indices, to_numpy(log_probabilities))
        retained = np.flatnonzero(tree.stops[keys] > chunk.stop)
        cached_nodes = keys[retained]
        for layer in cache.layers:
            layer.keys = layer.keys[:, :, retained]
            layer.values = layer.values[:, :, retained]
    return scores


def _has_user_hooks(layer: torch.nn.Module) -> bool:
    hooks = [*layer._forward_hooks.values(), *layer._forward_pre_hooks.values()]
    return any(
        not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks
    )
