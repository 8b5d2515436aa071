"""Prompts are split into features and fixed text, and spelled again without removed features."""

import numpy as np
import pytest

from xaudit import InputError, Prompts
from xaudit.data.text.prompt_layout import join_segments, split_prompt


def list_features(prompt, layout):
    return [segment.text for segment in split_prompt(prompt, layout) if segment.is_feature]


def remove_features(prompt, layout, removed):
    segments = split_prompt(prompt, layout)
    return join_segments(
        [item._replace(text="") if item.text in removed else item for item in segments]
    )[0]


@pytest.mark.parametrize(
    ("prompt", "layout", "expected"),
    [
        ("It isn't, Al.", Prompts(), ["It", "isn't", ",", "Al", "."]),
        (
            'Dr. J. Li paid 3.5 euros. "Why?" Title\nEnd',
            Prompts("sentences"),
            ["Dr. J. Li paid 3.5 euros.", '"Why?"', "Title", "End"],
        ),
        ("天晴。下雨！", Prompts("sentences"), ["天晴。", "下雨！"]),
        ("Text: One. Two.\nQ: Why?", Prompts("sentences", "Text:|Q:.*"), ["One.", "Two."]),
        ("One. Two.\nThree\n \nFour", Prompts("documents"), ["One. Two.\nThree", "Four"]),
        ("a\n\nb --- c", Prompts("documents", separator="---"), ["a\n\nb", "c"]),
        ("Doc a Doc b", Prompts("documents", separator="(?=Doc)"), ["Doc a", "Doc b"]),
        ("Al has 12 cars", Prompts(fixed=r"\d*"), ["Al", "has", "cars"]),
    ],
)
def test_prompt_is_split_into_expected_features(prompt, layout, expected):
    assert list_features(prompt, layout) == expected


@pytest.mark.parametrize("kind", ["words", "sentences", "documents"])
def test_segments_spell_any_prompt_and_locate_its_features(kind):
    rng = np.random.default_rng(0)
    for _ in range(200):
        prompt = "".join(rng.choice(list("ab .\n\n?Q:é。"), rng.integers(30)))
        layout = Prompts(kind, fixed="Q.?.?|:*")
        text, spans = join_segments(split_prompt(prompt, layout))
        assert text == prompt
        assert [text[start:stop] for start, stop in spans] == list_features(prompt, layout)


@pytest.mark.parametrize(
    ("prompt", "layout", "removed", "expected"),
    [
        ("One. Two.", Prompts("sentences"), ["One."], "Two."),
        ("One. Two.", Prompts("sentences"), ["One.", "Two."], ""),
        ("Text:\nOne. Two.\nQ", Prompts("sentences", "Text:|Q"), ["One."], "Text:\nTwo.\nQ"),
        ("Text:\nOne. Two.\nQ", Prompts("sentences", "Text:|Q"), ["One.", "Two."], "Text:\nQ"),
        ("good,bad", Prompts(), [","], "good bad"),
        ("very good, yes", Prompts(), ["good"], "very, yes"),
        ("a\n\nb\n\nc", Prompts("documents"), ["b"], "a\n\nc"),
    ],
)
def test_removal_keeps_fixed_text_and_boundaries(prompt, layout, removed, expected):
    assert remove_features(prompt, layout, removed) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "pages"}, "pages"),
        ({"fixed": "("}, "regular expression"),
        ({"fixed": ["a"]}, "must be a string"),
        ({"separator": "-"}, "for documents"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Prompts(**options)
