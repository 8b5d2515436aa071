"""Schema inference for fitted estimators and pipelines."""

from typing import Any

from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer

from xaudit.loaders.schema import ModelSchema
from xaudit.models.column_types import infer_column_types
from xaudit.models.estimators import libraries


def infer_estimator_schema(model: Any) -> ModelSchema:
    """Infer the schema of an estimator, a pipeline, a booster or an ONNX model."""
    expected = libraries.get_expected_columns(model)
    steps = libraries.get_steps(model)
    classes = libraries.get_classes(steps[-1])
    may_classify = classes is not None or callable(model) or hasattr(model, "predict_proba")
    return ModelSchema(
        expected.names,
        expected.column_count,
        infer_column_types(model),
        classes=None if classes is None else classes.tolist(),
        is_regression=not may_classify,
        is_text_model=isinstance(steps[0], CountVectorizer | HashingVectorizer),
    )
