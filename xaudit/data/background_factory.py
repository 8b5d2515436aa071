"""Selection of the background class for a codec. Backgrounds import codecs, never the reverse."""

from xaudit.arrays import FloatArray
from xaudit.data.background import Background
from xaudit.data.codec import InputCodec
from xaudit.data.composite.background import CompositeBackground
from xaudit.data.composite.codec import CompositeCodec
from xaudit.data.grid.background import GridBackground
from xaudit.data.grid.codec import GridCodec
from xaudit.data.table.background import TableBackground
from xaudit.data.table.codec import TableCodec
from xaudit.data.text.background import TextBackground
from xaudit.data.text.codec import TextCodec
from xaudit.data.text.prompt_background import PromptBackground
from xaudit.data.text.prompt_codec import PromptCodec


def build_background(codec: InputCodec, inputs: FloatArray) -> Background:
    """Build the background of a codec's data kind.

    Args:
        codec: The codec that encoded `inputs`.
        inputs: Encoded rows of shape (background_count, *input_shape).

    Returns:
        A background over the codec's features.
    """
    match codec:
        case TableCodec():
            return TableBackground(codec, inputs)
        case GridCodec():
            return GridBackground(codec, inputs)
        case CompositeCodec():
            return CompositeBackground(codec, inputs)
        case PromptCodec():
            return PromptBackground(codec, inputs)
        case TextCodec():
            return TextBackground(codec, inputs)
    raise TypeError(f"codec is a {type(codec).__name__}; expected a table, grid or text codec.")
