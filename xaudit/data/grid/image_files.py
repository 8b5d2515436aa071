"""Loading of a directory of image files."""

from pathlib import Path
from typing import Any, NamedTuple

from xaudit.data.limits import check_file_size, check_input_size
from xaudit.errors import InputError

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_GRAYSCALE_MODES = ("1", "L", "LA")


class ImageDirectory(NamedTuple):
    """The contents of an image directory.

    Attributes:
        images: PIL images, all grayscale or all RGB.
        paths: The path of each image, relative to the directory.
        skipped_count: The number of non-hidden files that are not images.
    """

    images: list[Any]
    paths: list[Path]
    skipped_count: int


def load_image_directory(directory: Path) -> ImageDirectory:
    """Load images recursively and apply their EXIF orientation.

    Args:
        directory: The root directory. Hidden files and subdirectories are ignored.

    Returns:
        The images, sorted by path.
    """
    paths = sorted(path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    visible_paths = [path for path in paths if not any(name.startswith(".") for name in path.parts)]
    image_paths = [path for path in visible_paths if path.suffix.lower() in _SUFFIXES]
    if not image_paths:
        raise InputError(
            f"{directory} holds no images. Pass a directory of image files, or the rows themselves."
        )
    images = [_load_image(directory / path) for path in image_paths]
    mode = "L" if all(image.mode in _GRAYSCALE_MODES for image in images) else "RGB"
    skipped_count = len(visible_paths) - len(image_paths)
    return ImageDirectory([image.convert(mode) for image in images], image_paths, skipped_count)


def _load_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    check_file_size(path)
    try:
        with Image.open(path) as image:
            check_input_size([image], str(path))  # uses the header, before decompression
            if image.mode.startswith(("I", "F")):
                raise InputError(
                    f"{path} has mode {image.mode!r}, with more than 8 bits per channel. "
                    "Pass such images as arrays."
                )
            return ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Can't read {path} as an image: {error}") from error
