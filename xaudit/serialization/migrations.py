"""Conversion of values that earlier releases stored to their current form."""

import re
from typing import Any


def migrate_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a decoded record's fields, by attribute name, in the current form.

    Release 0.1.0 describes a default background in words. It is now "X", with a row count. It
    stores no task, and explained every model without target classes as a regression.
    """
    is_regression = fields.get("prediction") is not None and fields.get("target") is None
    if is_regression and "task" not in fields:
        fields = fields | {"task": "regression"}
    settings = fields.get("settings", {})
    match = re.fullmatch(r"the (\d+) rows explained", str(settings.get("background")))
    if match is None:
        return fields
    return fields | {"settings": {**settings, "background": "X", "background_rows": int(match[1])}}
