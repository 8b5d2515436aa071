"""The codec of text pairs, and of texts whose outputs are read by token position.

A word is tokenized once, in its original context. Its substitute has as many tokens, so that no
token changes its position or segment. A substitute's code therefore also holds the original code.
"""

from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.data.text.codec import TextCodec, compute_word_shares, split_pieces
from xaudit.data.text.tokens import (
    TokenAlignment,
    TokenSequence,
    get_baseline_token,
    to_sequences,
    tokenize_with_offsets,
)
from xaudit.errors import InputError

_CODE_BASE = 2**26  # two codes fit in the mantissa of a float64


class _Token(NamedTuple):
    token_id: int
    type_id: int
    is_special: bool


class _Word(NamedTuple):
    """A word of a pair's first or second text, with its tokens and adjacent special tokens."""

    piece: str
    text_index: int
    tokens: tuple[_Token, ...]

    def __str__(self) -> str:
        return self.piece


class AlignedTextCodec(TextCodec):
    """Encodes texts, or pairs of texts, whose words can be replaced but not deleted."""

    can_delete_words = False

    @property
    def mask_token(self) -> str:
        if (token := get_baseline_token(self.tokenizer)) is None:
            raise InputError(
                "The tokenizer has no mask, unknown, pad or EOS token, but one is required to "
                "remove a word without moving the other tokens. Set its mask_token."
            )
        return token

    def substitute_words(self, inputs: FloatArray, codes: FloatArray | int) -> FloatArray:
        original_codes = _get_original_codes(inputs) * _CODE_BASE
        return super().substitute_words(inputs, original_codes + np.abs(codes) % _CODE_BASE)

    def decode(self, inputs: FloatArray) -> list[Any]:
        if not self.has_pairs:
            return super().decode(inputs)
        pairs = []
        for row in inputs:
            start = [word.text_index for word in self._get_words(row)].index(1)
            pairs.append((*super().decode(row[None, :start]), *super().decode(row[None, start:])))
        return pairs

    def get_row_keys(self, inputs: FloatArray) -> list[Any]:
        return [row.tobytes() for row in inputs]

    def tokenize(self, inputs: FloatArray) -> list[TokenSequence]:
        mask_ids = [self.tokenizer.convert_tokens_to_ids(self.mask_token)]
        sequences = []
        for row, codes in zip(inputs, self._to_word_codes(inputs).tolist(), strict=True):
            token_ids: list[int] = []
            type_ids: list[int] = []
            for word, code in zip(self._get_words(row), codes, strict=True):
                type_ids += [token.type_id for token in word.tokens]
                if code >= 0:
                    token_ids += [token.token_id for token in word.tokens]
                    continue
                tokens = self._get_word(-code).tokens
                new_ids = cycle(
                    [item.token_id for item in tokens if not item.is_special] or mask_ids
                )
                token_ids += [
                    item.token_id if item.is_special else next(new_ids) for item in word.tokens
                ]
            sequences.append(TokenSequence(token_ids, type_ids))
        return sequences

    def align_tokens(self, inputs: FloatArray) -> list[TokenAlignment]:
        alignments = []
        for words in map(self._get_words, inputs):
            is_special = np.array([token.is_special for word in words for token in word.tokens])
            shares = np.eye(len(words)).repeat([len(word.tokens) for word in words], axis=0)
            alignments.append(TokenAlignment(is_special, shares))
        return alignments

    def _split_rows(self, rows: list[Any]) -> list[list[Any]]:
        encoding = tokenize_with_offsets(self.tokenizer, rows)
        return [
            _assign_tokens(
                row if self.has_pairs else (row,),
                sequence,
                encoding.sequence_ids(row_index),
                encoding["offset_mapping"][row_index],
            )
            for row_index, (row, sequence) in enumerate(
                zip(rows, to_sequences(encoding), strict=True)
            )
        ]

    def _to_word_codes(self, inputs: FloatArray) -> IntArray:
        return np.fmod(inputs, _CODE_BASE).astype(np.intp)

    def _get_words(self, row: FloatArray) -> list[_Word]:
        """Return the original word at each index of an encoded row."""
        return list(map(self._get_word, _get_original_codes(row).tolist()))

    def _get_word(self, code: int) -> _Word:
        return self._vocabulary.pieces[code] or _Word("", 0, ())


def _get_original_codes(inputs: FloatArray) -> IntArray:
    return np.where(inputs < 0, -inputs // _CODE_BASE, inputs).astype(np.intp)


def _assign_tokens(
    texts: tuple[str, ...],
    sequence: TokenSequence,
    text_indices: list[int | None],
    offsets: list[tuple[int, int]],
) -> list[_Word]:
    """Give each token to the word that it overlaps most, and a special one to the previous word."""
    pieces = [(piece, index) for index, text in enumerate(texts) for piece in split_pieces(text)]
    word_indices = np.zeros(len(text_indices), dtype=int)
    first_word_index = 0
    for text_index, text in enumerate(texts):
        is_in_text = np.array([index == text_index for index in text_indices], dtype=bool)
        if (text_pieces := split_pieces(text)) and is_in_text.any():
            shares = compute_word_shares(np.array(text_pieces), np.array(offsets)[is_in_text])
            word_indices[is_in_text] = first_word_index + shares.argmax(axis=1)
        first_word_index += len(text_pieces)
    type_ids = sequence.type_ids or [0] * len(text_indices)
    is_special = [index is None for index in text_indices]
    tokens = list(map(_Token, sequence.token_ids, type_ids, is_special, strict=True))
    bounds = np.maximum.accumulate(word_indices).searchsorted(np.arange(len(pieces) + 1))
    return [
        _Word(piece, text_index, tuple(tokens[start:stop]))
        for (piece, text_index), start, stop in zip(pieces, bounds, bounds[1:], strict=False)
    ]
