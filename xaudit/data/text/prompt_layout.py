"""The `features=` option of a generative language model, and the splitting of its prompts."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from xaudit.data.text.codec import WORD_PATTERN
from xaudit.errors import InputError
from xaudit.validation import build_unknown_error, check_integer

_ABBREVIATIONS = ("Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Fig", "vs", r"e\.g", r"i\.e", "[A-Z]")
_NO_ABBREVIATION = "".join(rf"(?<!\b{abbreviation})" for abbreviation in _ABBREVIATIONS)
_CLOSERS = r"[\"'”’)\]」』]*"
_SENTENCE_END = rf"(?:(?:{_NO_ABBREVIATION}\.|[!?…؟।]){_CLOSERS}(?=\s)|[。！？]+{_CLOSERS}|\n)"
_BLANK_LINE = r"\n[^\S\n]*\n"
_FEATURE_NOUNS = {"words": "word", "sentences": "sentence", "documents": "document"}


@dataclass(frozen=True)
class Prompts:
    """The segmentation of a language model's prompts into features, and the text around them.

    Args:
        by: "words", "sentences" or "documents".
        fixed: A regular expression. Its matches belong to no feature and are never removed.
        separator: A regular expression for the fixed text between documents; by default a blank
            line.
        chat: Whether each prompt is a user message in the tokenizer's chat template; by default,
            if there is a template.
        system: A system message for the chat template.
        max_new_tokens: The maximum length of a greedy continuation.
    """

    by: str = "words"
    fixed: str | None = None
    separator: str | None = None
    chat: bool | None = None
    system: str | None = None
    max_new_tokens: int = 32

    def __post_init__(self) -> None:
        if self.by not in _FEATURE_NOUNS:
            raise build_unknown_error("kind of features for a prompt", self.by, _FEATURE_NOUNS)
        check_integer("max_new_tokens", self.max_new_tokens)
        if self.chat not in (None, True, False):
            raise InputError(f"chat must be True, False or None, not {self.chat!r}.")
        for name in ("fixed", "separator", "system"):
            value = getattr(self, name)
            if not isinstance(value, str | None):
                raise InputError(f"{name} must be a string, not a {type(value).__name__}.")
        for name, pattern in {"fixed": self.fixed, "separator": self.separator}.items():
            try:
                re.compile(pattern or "")
            except re.PatternError as error:
                raise InputError(
                    f"{name} must be a regular expression, but {pattern!r} is invalid: {error}. "
                    "Pass literal text through re.escape."
                ) from None
        if self.separator is not None and self.by != "documents":
            raise InputError(
                f"separator is for documents, but by={self.by!r}. Pass by='documents'."
            )

    @property
    def feature_noun(self) -> str:
        """The name of one feature, such as "sentence"."""
        return _FEATURE_NOUNS[self.by]


class Segment(NamedTuple):
    """A feature or a fixed part of a prompt.

    Attributes:
        whitespace: The whitespace before it.
        text: Its text, without surrounding whitespace; empty if it is removed.
        is_feature: Whether it can be removed.
    """

    whitespace: str
    text: str
    is_feature: bool


def read_prompt_layout(features: Any) -> Prompts:
    """Convert the `features=` argument of a language model: a name, a mapping or a `Prompts`."""
    if isinstance(features, Prompts):
        return features
    if isinstance(features, Mapping):
        option_names = [item.name for item in fields(Prompts)]
        if unknown_names := features.keys() - set(option_names):
            raise build_unknown_error("option for prompts:", unknown_names.pop(), option_names)
        return Prompts(**features)
    if not isinstance(features, str | None):
        raise InputError(
            f"features is a {type(features).__name__}, but a language model takes 'words', "
            "'sentences', 'documents' or an xaudit.Prompts."
        )
    return Prompts(features or "words")


def split_prompt(prompt: str, layout: Prompts, special_pattern: str = "") -> list[Segment]:
    """Split a prompt into segments that spell it. The last one is fixed, and may be empty.

    Args:
        prompt: Any text.
        layout: The kind of features, and the fixed spans.
        special_pattern: A regular expression for the tokenizer's special tokens, which are fixed.
    """
    matches = [
        match
        for pattern in filter(None, (layout.fixed, special_pattern))
        for match in re.finditer(pattern, prompt)
        if match[0]  # an empty match would split a feature, as only a separator may
    ]
    if layout.by == "documents":
        matches += re.finditer(layout.separator or _BLANK_LINE, prompt)
    fixed_spans = sorted(match.span() for match in matches)
    parts: list[tuple[str, bool]] = []
    end = 0
    for start, stop in [*fixed_spans, (len(prompt), len(prompt))]:
        if start > end:
            parts += [(text, True) for text in _iter_features(prompt[end:start], layout.by)]
        parts.append((prompt[max(start, end) : stop], False))
        end = max(end, stop)
    segments = []
    whitespace = ""
    for part, is_feature in parts:
        whitespace += part[: len(part) - len(part.lstrip())]
        if text := part.strip():
            segments.append(Segment(whitespace, text, is_feature))
            whitespace = part[len(part.rstrip()) :]
    return [*segments, Segment(whitespace, "", False)]


def join_segments(segments: list[Segment]) -> tuple[str, list[tuple[int, int]]]:
    """Spell a prompt without its removed features, keeping line breaks and word boundaries.

    Returns:
        The text, and each feature's start and stop offset in it.
    """
    parts: list[str] = []
    spans = []
    length = 0
    skipped: list[str] = []  # the whitespace before each removed feature since the last segment
    for whitespace, text, is_feature in segments:
        if is_feature and not text:
            skipped.append(whitespace)
            spans.append((length, length))
            continue
        if skipped and not parts:
            whitespace = skipped[0]
        elif skipped and text:
            if not whitespace and text[0].isalnum():
                joins_words = parts[-1][-1].isalnum() and parts[-1][-1] < "\u3000"
                whitespace = max(skipped) or (" " if joins_words else "")
            whitespace = max(whitespace, *skipped, key=lambda gap: gap.count("\n"))
        skipped = []
        parts.append(whitespace + text)
        length += len(parts[-1])
        if is_feature:
            spans.append((length - len(text), length))
    return "".join(parts), spans


def _iter_features(text: str, kind: str) -> Iterator[str]:
    """Yield consecutive parts of a text, each with one feature or only whitespace."""
    pattern = {"words": WORD_PATTERN, "sentences": _SENTENCE_END, "documents": r"\Z"}[kind]
    start = 0
    for match in re.finditer(pattern, text):
        yield text[start : match.end()]
        start = match.end()
    yield text[start:]
