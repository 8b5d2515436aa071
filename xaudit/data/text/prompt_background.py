"""Removal and substitution of a prompt's words, sentences or documents."""

import re
from functools import cached_property

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.text.background import TextBackground
from xaudit.data.text.codec import WORD_PATTERN
from xaudit.data.text.prompt_codec import PromptCodec


class PromptBackground(TextBackground):
    """The background of prompts. It supplies substitutes, which take the row's own frame."""

    codec: PromptCodec

    def sample_neighbors(
        self,
        inputs: FloatArray,
        neighbor_count: int,
        radius: float,
        rng: np.random.Generator,
        continuous: bool = False,
    ) -> FloatArray:
        """Substitute background words for a fraction `radius` of the words, and at least one."""
        texts = np.repeat(self.codec.decode_words(inputs)[:, None], neighbor_count, axis=1)
        for neighbors in texts:
            words = [
                (index, match)
                for index, text in enumerate(neighbors[0])
                for match in re.finditer(WORD_PATTERN, text)
            ]
            change_count = int(np.clip(round(radius * len(words)), 1, len(words)))
            for features in neighbors:
                # From the end, so that earlier offsets stay valid.
                for word_index in np.sort(rng.permutation(len(words))[:change_count])[::-1]:
                    index, match = words[word_index]
                    candidates = self._words_by_kind[match[0][0].isalnum()]
                    word = candidates[rng.integers(len(candidates))] if candidates else match[0]
                    text = features[index]
                    features[index] = text[: match.start()] + word + text[match.end() :]
        return self.codec.replace_features(inputs[:, None], texts)

    @cached_property
    def _feature_texts(self) -> np.ndarray:
        return self.codec.decode_words(self.inputs[self.inputs != 0])

    @cached_property
    def _words_by_kind(self) -> tuple[list[str], list[str]]:
        """The background's punctuation marks, and its words. Each replaces only its own kind."""
        words = re.findall(WORD_PATTERN, " ".join(self._feature_texts))
        marks = [word for word in words if not word[0].isalnum()]
        return marks, [word for word in words if word[0].isalnum()]

    def _sample_substitutes(
        self, inputs: FloatArray, draw_count: int, rng: np.random.Generator
    ) -> FloatArray:
        texts = rng.choice(self._feature_texts, (len(inputs), draw_count, inputs.shape[1]))
        return self.codec.replace_features(inputs[:, None], texts)
