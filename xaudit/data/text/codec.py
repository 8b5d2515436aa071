"""The codec of texts: each word and each punctuation mark is a feature.

An encoded row holds one code per word, padded with zeros. A zero before the end is a deleted word,
and a negative code is a substitute for the original word.
"""

import re
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.data.codec import InputCodec
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.text.tokens import (
    TokenAlignment,
    TokenSequence,
    decode_tokenizer_output,
    is_text_pair,
    is_tokenizer_output,
    to_sequences,
    tokenize_with_offsets,
)
from xaudit.errors import InputError
from xaudit.formatting import format_list

# Chinese and Japanese have no spaces, so each of their characters is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
# Accents and the vowel signs of Arabic, Hebrew, Indic scripts and Thai aren't \w.
_LETTERS = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0e7f])+"
WORD_PATTERN = rf"{_LETTERS}(?:['’]{_LETTERS})*|\S"
# A piece is a word with its leading whitespace; the last piece includes the trailing whitespace.
_PIECE = re.compile(rf"\s*(?:{WORD_PATTERN})(?:\s+\Z)?")
_VOCABULARY_LOCK = threading.Lock()

# Indices into the first axis of `_Vocabulary.spellings`.
_ORIGINAL, _AFTER_CHANGE, _SUBSTITUTE, _STRIPPED = range(4)


def split_words(text: str) -> list[str]:
    """Split a text into its features.

    Args:
        text: Any string.

    Returns:
        Its words and punctuation marks in order, without whitespace.
    """
    return re.findall(WORD_PATTERN, text)


def split_pieces(text: str) -> list[str]:
    """Split a text into its words with their whitespace, which join to the text."""
    return _PIECE.findall(text) if text.strip() else []


def compute_word_shares(pieces: np.ndarray, offsets: IntArray) -> FloatArray:
    """Compute the fraction of each token's characters that lies in each word.

    Args:
        pieces: One row of `TextCodec.decode_pieces`, of shape (word_count,).
        offsets: Start and stop character offset of each token, of shape (token_count, 2).

    Returns:
        Fractions of shape (token_count, word_count); each row sums to 1.
    """
    word_stops = np.cumsum([len(piece) for piece in pieces])
    word_starts = np.append(0, word_stops[:-1])
    token_starts = offsets[:, :1].clip(max=word_stops[-1] - 1)
    token_stops = np.maximum(offsets[:, 1:], token_starts + 1)  # a whitespace token may be empty
    overlaps = np.minimum(token_stops, word_stops) - np.maximum(token_starts, word_starts)
    overlaps = overlaps.clip(min=0)
    return overlaps / overlaps.sum(axis=1, keepdims=True)


class TextCodec(InputCodec):
    """Encodes texts as word codes of shape (row_count, word_count).

    Args:
        X: Texts in a form that `read_texts` accepts.
        tokenizer: The model's Hugging Face tokenizer, if it has one.

    Attributes:
        has_pairs: Whether each row is a pair of texts.
        can_delete_words: Whether a removed word may leave no token.
    """

    kind = "text"
    prefers_log_odds = True
    can_delete_words = True

    def __init__(self, X: Any, tokenizer: Any = None) -> None:
        self.tokenizer = tokenizer
        self._vocabulary = _Vocabulary(self.mask_token or "")
        rows = read_texts(X, "X", tokenizer)
        self.has_pairs = is_text_pair(rows[0])
        lengths = [len(split_words(" ".join(row) if self.has_pairs else row)) for row in rows]
        if empty_indices := [index for index, length in enumerate(lengths) if not length]:
            raise InputError(
                f"Row {format_list(empty_indices)} of X has no words, but at least one is "
                "required. Remove that row."
            )
        indices = np.arange(max(lengths))
        self.feature_mask = FeatureMask.from_ids(indices, (f"word {index}" for index in indices))

    @property
    def mask_token(self) -> str | None:
        """The token that replaces a removed word, if there is one."""
        return getattr(self.tokenizer, "mask_token", None)

    def encode(self, data: Any, name: str = "X") -> FloatArray:
        """Encode texts without truncation; one longer than those of `X` widens the result."""
        rows = read_texts(data, name, self.tokenizer)
        if is_text_pair(rows[0]) != self.has_pairs:
            actual, expected = ("texts", "pairs") if self.has_pairs else ("pairs", "texts")
            raise InputError(f"{name} holds {actual}, but X holds {expected}. Pass {expected}.")
        pieces = self._split_rows(rows)
        inputs = np.zeros((len(pieces), max(self.feature_mask.feature_count, *map(len, pieces))))
        for row, codes in zip(inputs, self._vocabulary.encode_pieces(pieces), strict=True):
            row[: len(codes)] = codes
        return inputs

    def _split_rows(self, rows: list[Any]) -> list[list[Any]]:
        """Split each row into the pieces that get a code."""
        return list(map(split_pieces, rows))

    def _to_word_codes(self, inputs: FloatArray) -> IntArray:
        """Return the vocabulary code of each word, negated for a substitute."""
        return inputs.astype(np.intp)

    def substitute_words(self, inputs: FloatArray, codes: FloatArray | int) -> FloatArray:
        """Replace every word of `inputs` by the substitute in `codes`, which broadcasts with it."""
        return np.where(inputs != 0, -np.abs(codes), 0.0)

    def get_row_keys(self, inputs: FloatArray) -> list[Any]:
        """Return one hashable key per row; rows with equal keys have equal tokens."""
        return self.decode(inputs)

    def tokenize(self, inputs: FloatArray) -> list[TokenSequence]:
        """Return the tokens of each encoded row, without padding or truncation."""
        return to_sequences(self.tokenizer(self.decode(inputs), truncation=False, verbose=False))

    def align_tokens(self, inputs: FloatArray) -> list[TokenAlignment]:
        """Relate the tokens of each encoded row to its words."""
        encoding = tokenize_with_offsets(self.tokenizer, self.decode(inputs))
        return [
            TokenAlignment(np.array(is_special, bool), compute_word_shares(pieces, np.array(spans)))
            for pieces, is_special, spans in zip(
                self.decode_pieces(inputs),
                encoding["special_tokens_mask"],
                encoding["offset_mapping"],
                strict=True,
            )
        ]

    def decode(self, inputs: FloatArray) -> list[Any]:
        return ["".join(pieces) for pieces in self.decode_pieces(inputs).tolist()]

    def decode_pieces(self, inputs: FloatArray) -> np.ndarray:
        """Decode each word with its leading whitespace, so that a removal never joins two words.

        Args:
            inputs: Word codes of shape (row_count, word_count).

        Returns:
            An object array of strings of the same shape.
        """
        codes = self._to_word_codes(inputs)
        is_substitute = codes < 0
        follows_change = np.pad(codes[:, :-1] <= 0, [(0, 0), (1, 0)])
        is_first_word = np.cumsum(codes != 0, axis=1) == 1
        changed_variants = np.where(is_substitute, _SUBSTITUTE, _AFTER_CHANGE)
        changed_variants[is_first_word] = _STRIPPED
        variants = np.where(is_substitute | follows_change, changed_variants, _ORIGINAL)
        return self._vocabulary.spellings[variants, np.abs(codes)]

    def decode_words(self, inputs: FloatArray) -> np.ndarray:
        """Decode word codes of any shape to an object array of words without whitespace."""
        return self._vocabulary.spellings[_STRIPPED, np.abs(self._to_word_codes(inputs))]

    def aggregate_spans(self, row: FloatArray, spans: Any, values: Any) -> FloatArray:
        """Sum the values of character spans into words.

        Args:
            row: Word codes of one text, of shape (word_count,).
            spans: Start and stop character offsets, of shape (span_count, 2).
            values: One value per span.

        Returns:
            Sums of shape (word_count,).
        """
        shares = compute_word_shares(self.decode_pieces(row[None])[0], np.reshape(spans, (-1, 2)))
        return shares.T @ np.asarray(values)

    def build_feature_mask(self, inputs: FloatArray) -> FeatureMask:
        return self.feature_mask.truncate_per_row(np.count_nonzero(inputs, axis=1))

    def check_single_texts(self, consumer: str) -> None:
        """Raise an `InputError`, which names `consumer`, if the rows are pairs of texts."""
        if self.has_pairs:
            raise InputError(
                f"{consumer} takes one text per row, but X holds pairs. Use a built-in method."
            )

    def check_numeric(self, consumer: str) -> None:
        if self.tokenizer is None:
            raise InputError(
                f"{consumer} needs numbers, but X is text and there is no tokenizer. Pass a "
                "Hugging Face model as (model, tokenizer), or a function of a list of strings."
            )


class _Vocabulary:
    """The codes of all pieces encoded so far. Code 0 is padding, and code 1 is the mask token."""

    def __init__(self, mask_token: str) -> None:
        self._code_by_piece: dict[Any, int] = {}
        self.pieces: list[Any] = [None, None]
        self.spellings = np.array([["", f" {mask_token}"]] * 3 + [["", mask_token]], dtype=object)

    def encode_pieces(self, texts: list[list[Any]]) -> list[list[int]]:
        """Return the code of each piece of each text, adding new pieces to the vocabulary."""
        with _VOCABULARY_LOCK:
            codes = self._code_by_piece
            new_pieces = dict.fromkeys(
                piece for text in texts for piece in text if piece not in codes
            )
            if new_pieces:
                codes |= {piece: code for code, piece in enumerate(new_pieces, len(codes) + 2)}
                self.pieces += new_pieces
                spellings = np.array([_build_spellings(str(piece)) for piece in new_pieces], object)
                self.spellings = np.hstack([self.spellings, spellings.T])
            return [[codes[piece] for piece in text] for text in texts]


def _build_spellings(piece: str) -> tuple[str, str, str, str]:
    """Spell a piece as in the original, after a changed word, as a substitute, and stripped."""
    return piece, f" {piece}" if piece[0].isalnum() else piece, f" {piece.strip()}", piece.strip()


def read_texts(data: Any, name: str, tokenizer: Any = None) -> list[Any]:
    """Validate a non-empty sequence of texts, and convert it to a list.

    Args:
        data: Strings. With a tokenizer, also pairs of strings, or that tokenizer's output.
        name: Parameter name for error messages.
        tokenizer: The model's Hugging Face tokenizer, if it has one.

    Returns:
        Strings, or tuples of two strings.
    """
    if tokenizer is not None and is_tokenizer_output(data):
        data = decode_tokenizer_output(data, tokenizer, name)
    if isinstance(data, Mapping):
        raise InputError(
            f"{name} is a {type(data).__name__} with the keys {format_list(list(data), 3)}, but "
            "must be a list of texts. Pass the texts themselves, one per row."
        )
    if isinstance(data, str) or getattr(data, "ndim", 1) != 1 or not hasattr(data, "__iter__"):
        raise InputError(f"{name} must be a list of texts, not a {type(data).__name__}.")
    texts = list(data)
    if tokenizer is not None and texts and is_text_pair(texts[0]):
        for index, pair in enumerate(texts):
            if not is_text_pair(pair) or not all(map(str.strip, pair)):
                raise InputError(
                    f"Row {index} of {name} is {pair!r}, but each row must be a pair of texts that "
                    "both have words. Remove that row."
                )
        return list(map(tuple, texts))
    if invalid_indices := [index for index, text in enumerate(texts) if not isinstance(text, str)]:
        raise InputError(
            f"Row {format_list(invalid_indices)} of {name} isn't text: its type is "
            f"{type(texts[invalid_indices[0]]).__name__}, but str is expected. Remove that row."
        )
    if not texts:
        raise InputError(f"{name} is empty: it has no rows. Pass at least one.")
    return texts
