"""Token sequences, and the texts within a Hugging Face tokenizer's output."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, to_numpy
from xaudit.errors import InputError
from xaudit.formatting import format_list

_INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids")
_METADATA_NAMES = ("offset_mapping", "special_tokens_mask", "length", "overflow_to_sample_mapping")


class TokenSequence(NamedTuple):
    """One row's tokens, without padding.

    Attributes:
        token_ids: The id of each token.
        type_ids: The segment of each token; empty if all are in segment 0.
    """

    token_ids: Sequence[int]
    type_ids: Sequence[int] = ()


class TokenAlignment(NamedTuple):
    """How one row's tokens relate to its words.

    Attributes:
        is_special: Whether the tokenizer added each token; shape (token_count,).
        word_shares: Each token's share in each word, of shape (token_count, word_count).
    """

    is_special: BoolArray
    word_shares: FloatArray


def to_sequences(encoding: Any) -> list[TokenSequence]:
    """Convert a tokenizer's unpadded output to one sequence per row."""
    token_ids = encoding["input_ids"]
    type_ids = encoding.get("token_type_ids") or [()] * len(token_ids)
    return list(map(TokenSequence, token_ids, type_ids, strict=True))


def tokenize_with_offsets(tokenizer: Any, texts: list[Any]) -> Any:
    """Tokenize texts or pairs without padding, with character offsets and special-token masks."""
    if not tokenizer.is_fast:
        raise InputError(
            f"The tokenizer is a {type(tokenizer).__name__}, but aligning tokens with words "
            "requires a fast tokenizer. Load it with use_fast=True."
        )
    return tokenizer(
        texts,
        truncation=False,
        verbose=False,
        return_offsets_mapping=True,
        return_special_tokens_mask=True,
    )


def get_baseline_token(tokenizer: Any) -> Any:
    """Return the mask token, or else the special token that best stands for no information."""
    return tokenizer.mask_token or tokenizer.unk_token or tokenizer.pad_token or tokenizer.eos_token


def is_tokenizer_output(data: Any) -> bool:
    """Return whether `data` is a `BatchEncoding`, or a dict like one."""
    return isinstance(data, Mapping) and "input_ids" in data


def is_text_pair(row: Any) -> bool:
    """Return whether `row` is a tuple or a list of two strings."""
    is_pair = isinstance(row, tuple | list) and len(row) == 2
    return is_pair and all(isinstance(text, str) for text in row)


def decode_tokenizer_output(encoding: Mapping[str, Any], tokenizer: Any, name: str) -> list[Any]:
    """Recover the texts or pairs whose tokens are exactly those that the attention mask selects.

    Args:
        encoding: A tokenizer's output for a batch, as lists, arrays or tensors.
        tokenizer: That tokenizer.
        name: Parameter name for error messages.

    Returns:
        One string, or one tuple of two strings, per row.
    """
    if unknown_names := encoding.keys() - {*_INPUT_NAMES, *_METADATA_NAMES}:
        raise InputError(
            f"{name} has the keys {format_list(sorted(unknown_names))}, but only "
            f"{format_list(_INPUT_NAMES)} reach the model. Remove the others."
        )
    columns = {key: list(map(to_numpy, encoding[key])) for key in _INPUT_NAMES if key in encoding}
    shapes = [row.shape for row in columns["input_ids"]]
    for key, rows in columns.items():
        if [row.shape for row in rows] != shapes or any(row.ndim != 1 for row in rows):
            raise InputError(
                f"{name}[{key!r}] must have one sequence per row, with the lengths of input_ids, "
                f"but its rows have the shapes {format_list([row.shape for row in rows], 3)}. Pass "
                "the tokenizer's output for a list of texts."
            )
    masks = columns.pop("attention_mask", [np.ones(shape) for shape in shapes])
    return [
        _decode_row(
            {key: rows[index][mask != 0].tolist() for key, rows in columns.items()},
            tokenizer,
            f"Row {index} of {name}",
        )
        for index, mask in enumerate(masks)
    ]


def _decode_row(row: dict[str, list[int]], tokenizer: Any, description: str) -> Any:
    separator_ids = set(tokenizer.all_special_ids)
    separator_ids -= {tokenizer.unk_token_id, tokenizer.mask_token_id}
    texts = tuple(
        tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)
        for is_separator, token_ids in groupby(row["input_ids"], separator_ids.__contains__)
        if not is_separator
    )
    if len(texts) in (1, 2):
        encoding = tokenizer(*texts, truncation=False, verbose=False)
        if all(encoding.get(key) == values for key, values in row.items()):
            return texts if len(texts) == 2 else texts[0]
    raise InputError(
        f"{description} decodes to {format_list(texts, 3)}, for which the model's tokenizer gives "
        "other tokens. Pass the texts themselves, or include the attention_mask of any padding."
    )
