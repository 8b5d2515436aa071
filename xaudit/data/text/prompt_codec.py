"""The codec of a generative language model's prompts.

An encoded row holds one code per feature, padded with zeros. A code is a hash of the feature's text
and of the row's frame: its fixed text and its continuation. A removed feature has the code of an
empty text in that frame, so any mixture of a row and its baselines determines one score.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import asdict
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.text.codec import TextCodec, read_texts
from xaudit.data.text.prompt_layout import Prompts, Segment, join_segments, split_prompt
from xaudit.errors import InputError
from xaudit.formatting import format_list

type TokenIds = tuple[int, ...]

_CODE_BITS = 52  # a float64 holds such an integer exactly


class Continuation(NamedTuple):
    """The text after a prompt, and the tokens that are scored under every change to the prompt."""

    text: str
    token_ids: TokenIds


class _Frame(NamedTuple):
    """What all versions of a prompt share. Its features have no text."""

    segments: tuple[Segment, ...]
    continuation: Continuation | None
    digest: bytes


class PromptCodec(TextCodec):
    """Encodes prompts and their continuations as codes of shape (row_count, feature_count).

    Args:
        X: A sequence of strings.
        tokenizer: The model's Hugging Face tokenizer.
        options: The features, the fixed spans and the chat settings.

    Attributes:
        uses_chat: Whether a prompt is a user message in the tokenizer's chat template.
    """

    prefers_log_odds = False

    def __init__(self, X: Any, tokenizer: Any, options: Prompts) -> None:
        self.tokenizer = tokenizer
        self.has_pairs = False
        self.options = options
        self.layout = asdict(options)
        has_template = bool(getattr(tokenizer, "chat_template", None))
        self.uses_chat = has_template if options.chat is None else options.chat
        if (self.uses_chat and not has_template) or (options.system and not self.uses_chat):
            cause = "chat is False" if has_template else "the tokenizer has no chat template"
            raise InputError(
                f"chat=True and system= need a chat template, but {cause}. Write that text into "
                "the prompts, and match it with fixed=."
            )
        special_tokens = {*tokenizer.all_special_tokens}
        special_tokens |= {
            str(item) for item in tokenizer.added_tokens_decoder.values() if item.special
        }
        special_tokens = set(filter(str.strip, special_tokens))
        self._special_pattern = "|".join(map(re.escape, sorted(special_tokens)[::-1]))
        self._entries: dict[float, tuple[_Frame, str]] = {}
        lengths = [
            sum(segment.is_feature for segment in segments) for segments in self._split(X, "X")
        ]
        names = (f"{options.feature_noun} {index}" for index in range(max(lengths)))
        self.feature_mask = FeatureMask.from_ids(np.arange(max(lengths)), names)

    @property
    def mask_token(self) -> None:
        """None, since a generative model isn't trained on masked text."""
        return None

    def get_hashed_state(self) -> object:
        return self.tokenizer, self.layout, self.feature_mask  # a code is a hash of its content

    def encode(
        self, data: Any, name: str = "X", continuations: Sequence[Continuation] | None = None
    ) -> FloatArray:
        """Encode prompts. Without `continuations`, the rows can be decoded but not scored."""
        rows = []
        for index, segments in enumerate(self._split(data, name)):
            skeleton = tuple(
                item._replace(text="") if item.is_feature else item for item in segments
            )
            continuation = None if continuations is None else continuations[index]
            digest = hashlib.sha256(ascii((skeleton, continuation)).encode()).digest()
            frame = _Frame(skeleton, continuation, digest)
            rows.append([self._register(frame, item.text) for item in segments if item.is_feature])
        inputs = np.zeros((len(rows), max(self.feature_mask.feature_count, *map(len, rows))))
        for row, codes in zip(inputs, rows, strict=True):
            row[: len(codes)] = codes
        return inputs

    def replace_features(self, inputs: FloatArray, texts: Any) -> FloatArray:
        """Give features other texts in the same frames; an empty text removes its feature.

        Args:
            inputs: Codes of any shape.
            texts: Strings that broadcast with `inputs`.

        Returns:
            Codes of the broadcast shape, with the padding unchanged.
        """

        def replace_code(code: float, text: str) -> float:
            return self._register(self._entries[code][0], text) if code else 0

        return np.vectorize(replace_code, otypes=[float])(inputs, np.asarray(texts, dtype=object))

    def decode(self, inputs: FloatArray) -> list[str]:
        return [self.decode_with_spans(row)[0] for row in inputs]

    def decode_with_spans(self, row: FloatArray) -> tuple[str, list[tuple[int, int]]]:
        """Decode one row of codes to its prompt, and each feature's start and stop offset."""
        codes = row.tolist()
        texts = (self._entries[code][1] for code in codes)
        return join_segments(
            [
                Segment(segment.whitespace, next(texts), True) if segment.is_feature else segment
                for segment in self._entries[codes[0]][0].segments
            ]
        )

    def decode_words(self, inputs: FloatArray) -> np.ndarray:
        """Decode codes of any shape to an object array of the features' texts."""
        get_texts = np.vectorize(lambda code: self._entries[code][1] if code else "", [object])
        return get_texts(inputs)

    def decode_pieces(self, inputs: FloatArray) -> np.ndarray:
        raise _build_external_error()

    def get_continuations(self, inputs: FloatArray) -> list[Continuation]:
        """Return the continuation of each row of (row_count, feature_count) codes."""
        continuations = [self._entries[code][0].continuation for code in inputs[:, 0].tolist()]
        if None in continuations:
            raise _build_external_error()
        return continuations  # type: ignore[return-value]

    def render_prompt(self, prompt: str) -> str:
        """Return the text that the model reads: the prompt in the chat template, if it is used."""
        if not self.uses_chat:
            return prompt
        system = self.options.system
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": prompt})
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )

    def tokenize_prompts(self, prompts: Sequence[str], **options: bool) -> Any:
        """Tokenize prompts as the model reads them, with the tokenizer's `options`."""
        texts = list(map(self.render_prompt, prompts))
        bos_token = self.tokenizer.bos_token
        # A chat template writes its own special tokens, and so may the user.
        return [
            self.tokenizer(
                text,
                add_special_tokens=not (
                    self.uses_chat or (bos_token and text.startswith(bos_token))
                ),
                truncation=False,
                verbose=False,
                **options,
            )
            for text in texts
        ]

    def _split(self, data: Any, name: str) -> list[list[Segment]]:
        prompts = read_texts(data, name)
        if self.uses_chat and self.options.chat is None and self._special_pattern:
            for index, prompt in enumerate(prompts):
                if match := re.search(self._special_pattern, prompt):
                    raise InputError(
                        f"Row {index} of {name} has the special token {match[0]!r}, so it may "
                        "already be in the chat template. Pass the user's message alone, or "
                        "features=xaudit.Prompts(chat=False) with its role names in fixed=."
                    )
        rows = [split_prompt(prompt, self.options, self._special_pattern) for prompt in prompts]
        has_features = [any(segment.is_feature for segment in segments) for segments in rows]
        if not all(has_features):
            raise InputError(
                f"Row {format_list(np.flatnonzero(np.logical_not(has_features)))} of {name} has no "
                f"{self.options.by} outside fixed={self.options.fixed!r}, but at least one is "
                "required. Remove that row, or narrow fixed=."
            )
        return rows

    def _register(self, frame: _Frame, text: str) -> float:
        digest = hashlib.sha256(frame.digest + ascii(text).encode()).digest()
        code = float(int.from_bytes(digest[:8]) % 2**_CODE_BITS + 1)
        known_frame, known_text = self._entries.setdefault(code, (frame, text))
        if known_frame.digest != frame.digest or known_text != text:
            raise RuntimeError(f"The feature {shorten(text, 40)!r} has the hash of another one.")
        return code


def _build_external_error() -> InputError:
    return InputError(
        "A language model's score needs a prompt with its continuation and fixed spans, but this "
        "passes the text alone. Use a built-in method, or a function (model, X, target)."
    )
