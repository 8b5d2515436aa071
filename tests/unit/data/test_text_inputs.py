"""Encoding and validation of text inputs."""

import numpy as np
import pytest
from text_fixtures import predict_sentiment

import xaudit
from xaudit.data.text.codec import TextCodec, split_words


def test_text_codec_round_trips_unicode_and_whitespace():
    rng = np.random.default_rng(0)
    characters = list("ab é\n\t.,'’-猫🙂कि_1 ")
    texts = ["x" + "".join(rng.choice(characters, rng.integers(20))) for _ in range(200)]
    texts += [" leading", "trailing \n"]
    codec = TextCodec(texts)
    encoded = codec.encode(texts)
    assert codec.decode(encoded) == texts
    assert codec.build_feature_mask(encoded).lengths.tolist() == [
        len(split_words(text)) for text in texts
    ]


@pytest.mark.parametrize(
    ("texts", "message"),
    [(["good", " "], "Row 1 of X has no words"), (["good", None], "Row 1 of X isn't text")],
)
def test_empty_or_missing_text_error_names_row(texts, message):
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(predict_sentiment, texts, "shap")
