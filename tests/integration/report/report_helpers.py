"""Names that are special in HTML, mathtext, spreadsheets or Jinja, shared by the report tests."""

FEATURE_NAMES = [
    "<img src=x onerror=alert(1)>",
    r"$\frac$ and $b$",
    "=1+1",
    "</script>&amp;",
    "{{ 7*7 }}",
]
FAILING_METHOD = "<i>$no_\\ise$</i>"
