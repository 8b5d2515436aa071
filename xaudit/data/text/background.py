"""Removal and substitution of words."""

from collections import Counter
from functools import cached_property

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.background import Background, Baselines
from xaudit.data.text.codec import TextCodec
from xaudit.data.text.prompt_codec import PromptCodec
from xaudit.errors import InputError
from xaudit.validation import build_unknown_error

_MASK_CODE = 1


def get_removal_schemes(codec: TextCodec) -> tuple[str, ...]:
    """Return the removal schemes, the default first; "mask" requires a mask token."""
    schemes = ("deletion", "background") if codec.can_delete_words else ("background",)
    return schemes if codec.mask_token is None else ("mask", *schemes)


def remove_all_words(codec: TextCodec, inputs: FloatArray, scheme: str) -> FloatArray:
    """Mask or delete every word.

    Args:
        codec: The codec that encoded `inputs`.
        inputs: Word codes of shape (row_count, word_count).
        scheme: "mask" or "deletion".

    Returns:
        Baselines of the same shape.
    """
    deterministic_schemes = get_removal_schemes(codec)[:-1]
    if scheme not in deterministic_schemes:
        raise build_unknown_error("removal scheme", scheme, deterministic_schemes)
    if isinstance(codec, PromptCodec):
        return codec.replace_features(inputs, "")
    return (
        codec.substitute_words(inputs, _MASK_CODE) if scheme == "mask" else np.zeros(inputs.shape)
    )


class TextBackground(Background):
    """The background of texts; `inputs` holds word codes."""

    codec: TextCodec

    @property
    def schemes(self) -> tuple[str, ...]:  # type: ignore[override]
        return get_removal_schemes(self.codec)

    def scale_draw_count(self, draw_count: int) -> int:
        return max(1, draw_count // 4)

    def sample_baselines(
        self, scheme: str, inputs: FloatArray, draw_count: int, rng: np.random.Generator
    ) -> Baselines:
        if scheme not in self.schemes:
            raise build_unknown_error("removal scheme", scheme, self.schemes)
        if scheme != "background":
            return Baselines.from_rows(remove_all_words(self.codec, inputs, scheme))
        values = self._sample_substitutes(inputs, draw_count, rng).reshape(-1, inputs.shape[1])
        return Baselines(values, np.arange(len(values)).reshape(-1, draw_count))

    def sample_neighbors(
        self,
        inputs: FloatArray,
        neighbor_count: int,
        radius: float,
        rng: np.random.Generator,
        continuous: bool = False,
    ) -> FloatArray:
        """Substitute background words for a fraction `radius` of the words, and at least one."""
        uniform_samples = rng.random((len(inputs), neighbor_count, inputs.shape[1]))
        ranks = np.argsort(np.argsort(np.where(inputs[:, None] != 0, uniform_samples, np.inf)))
        change_counts = np.maximum(1, np.round(radius * np.count_nonzero(inputs, axis=1)))
        substitutes = self._sample_substitutes(inputs, neighbor_count, rng)
        return np.where(ranks < change_counts[:, None, None], substitutes, inputs[:, None])

    def compute_displacement(self, inputs: FloatArray, references: FloatArray) -> FloatArray:
        return (inputs != references).astype(float)

    def standardize(self, inputs: FloatArray) -> FloatArray:
        """Score each word by the fraction of background texts that don't contain it."""
        count_texts = np.vectorize(lambda word: self._document_counts[word.lower()], otypes=[float])
        inputs = inputs[:, : self.feature_mask.feature_count]
        frequencies = count_texts(self.codec.decode_words(inputs)) / (len(self) + 1)
        return np.where(inputs != 0, 1 - frequencies, 0)

    def compute_control_values(self, inputs: FloatArray) -> dict[str, FloatArray]:
        word_lengths = np.vectorize(len, otypes=[float])(self.codec.decode_words(inputs))
        return {"word length": word_lengths, "rarity": self.standardize(inputs)}

    @property
    def shift_offset(self) -> FloatArray:
        raise InputError("X is text, but only numeric inputs can be shifted by a constant.")

    @property
    def scale(self) -> FloatArray:
        return np.ones(1)

    @cached_property
    def _document_counts(self) -> Counter[str]:
        """The number of background texts that contain each lowercase word."""
        texts = self.codec.decode_words(self.inputs).tolist()
        return Counter(word for text in texts for word in {word.lower() for word in text})

    @cached_property
    def _substitute_codes(self) -> FloatArray:
        """The background's words; single-token ones if possible, so no text gains tokens."""
        codes = self.inputs[self.inputs != 0]
        if self.codec.tokenizer is None:
            return codes
        unique_codes = np.unique(codes)
        words = [f" {word}" for word in self.codec.decode_words(unique_codes)]
        token_ids = self.codec.tokenizer(words, add_special_tokens=False)["input_ids"]
        single_token_codes = unique_codes[[len(ids) == 1 for ids in token_ids]]
        return codes[np.isin(codes, single_token_codes)] if len(single_token_codes) else codes

    def _sample_substitutes(
        self, inputs: FloatArray, draw_count: int, rng: np.random.Generator
    ) -> FloatArray:
        """Draw a substitute for each word, as (row_count, draw_count, word_count)."""
        if not self.inputs.any():
            raise InputError("background has no words. Pass texts similar to those of X.")
        codes = rng.choice(self._substitute_codes, (len(inputs), draw_count, inputs.shape[1]))
        return self.codec.substitute_words(inputs[:, None], codes)
