"""The column types and categories that fitted estimators and pipelines were trained on."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline

from xaudit.data.table.column_type import NUMERIC, TEXT, ColumnType
from xaudit.errors import InputError
from xaudit.models.estimators import libraries
from xaudit.models.onnx.model import OnnxModel
from xaudit.optional import import_optional

type ColumnTypes = dict[int, ColumnType]  # by column index

_SUBESTIMATOR_ATTRIBUTES = ("estimator", "estimators", "regressor", "transformer_list")


def infer_column_types(model: Any) -> ColumnTypes:
    """Infer the types that an estimator, a pipeline, a booster or an ONNX model determines."""
    column_count = libraries.get_expected_columns(model).column_count or 0
    return _trace_types(libraries.get_steps(model), list(range(column_count)))


def _trace_types(steps: list[Any], column_indices: list[int]) -> ColumnTypes:
    """Trace columns through `steps` to the first step that determines their types."""
    if not steps:
        return {}
    step, *later_steps = steps
    if step == "passthrough" or step is None:
        return _trace_types(later_steps, column_indices)
    if isinstance(step, Pipeline):
        return _trace_types([*(inner for _, inner in step.steps), *later_steps], column_indices)
    if isinstance(step, ColumnTransformer):
        return _trace_column_transformer(step, column_indices)
    if isinstance(step, SimpleImputer):
        return _trace_imputer(step, later_steps, column_indices)
    if isinstance(step, CountVectorizer | HashingVectorizer):
        return dict.fromkeys(column_indices, ColumnType(missing_value=""))
    encoder_categories = getattr(step, "categories_", [])
    if len(encoder_categories) == len(column_indices):
        return {
            index: _build_encoder_type(categories.tolist())
            for index, categories in zip(column_indices, encoder_categories, strict=True)
        }
    if (native_types := _get_native_types(step)) is not None:
        return {index: native_types.get(j, NUMERIC) for j, index in enumerate(column_indices)}
    return dict.fromkeys(column_indices, NUMERIC) if _requires_numbers(step) else {}


def _trace_column_transformer(step: ColumnTransformer, column_indices: list[int]) -> ColumnTypes:
    """Merge the column types of all branches, preferring types with known categories."""
    indices_by_branch = getattr(step, "_transformer_to_input_indices", {})
    selectors = {name: selector for name, _, selector in step.transformers}
    types: ColumnTypes = {}
    for name, branch, _ in step.transformers_:
        branch_indices = [column_indices[j] for j in indices_by_branch.get(name, [])]
        branch_types = _trace_types([branch], branch_indices)
        # A refitted clone selects its columns by dtype again, so the dtype must be preserved.
        if getattr(selectors.get(name), "dtype_include", None) in ("category", ["category"]):
            branch_types = _mark_categorical(branch_types)
        for index, column_type in branch_types.items():
            if index not in types or column_type.categories:
                types[index] = column_type
    return types


def _trace_imputer(
    imputer: SimpleImputer, later_steps: list[Any], column_indices: list[int]
) -> ColumnTypes:
    """Infer types from the imputed values, and from later steps if the columns are preserved."""
    types = {
        index: TEXT if isinstance(value, str) else NUMERIC
        for index, value in zip(column_indices, imputer.statistics_, strict=True)
    }
    drops_columns = any(value != value for value in imputer.statistics_)
    if not imputer.add_indicator and not drops_columns:
        types |= _trace_types(later_steps, column_indices)
    return {
        index: replace(column_type, missing_value=imputer.missing_values)
        for index, column_type in types.items()
    }


def _requires_numbers(step: Any) -> bool:
    """Return whether a step is known to accept only numeric columns."""
    module_name = type(step).__module__
    if hasattr(step, "func") or not module_name.startswith("sklearn."):
        return False
    # A meta-estimator other than a forest may pass the columns to an encoder.
    is_meta_estimator = any(hasattr(step, name) for name in _SUBESTIMATOR_ATTRIBUTES)
    return not is_meta_estimator or module_name.startswith("sklearn.ensemble._forest")


def _get_native_types(step: Any) -> ColumnTypes | None:
    """Return the non-numeric columns of a model with native category support, otherwise None."""
    library_name = libraries.get_library_name(step)
    if isinstance(step, OnnxModel):
        return dict.fromkeys(step.text_column_indices, TEXT)
    if library_name == "catboost":
        indices = [*step.get_cat_feature_indices(), *step.get_text_feature_indices()]
        return dict.fromkeys(indices, TEXT)
    if library_name == "lightgbm":
        return _get_lightgbm_types(getattr(step, "booster_", step))
    if library_name == "xgboost":
        return _get_xgboost_types(step if libraries.is_booster(step) else step.get_booster())
    if getattr(step, "is_categorical_", None) is not None:  # histogram gradient boosting
        types = _trace_types([step._preprocessor], list(range(step.n_features_in_)))
        return _mark_categorical(types)
    return None


def _get_lightgbm_types(booster: Any) -> ColumnTypes:
    category_lists = booster.pandas_categorical
    if not category_lists:
        return {}
    parameters = booster.params
    indices = parameters.get("categorical_feature") or parameters.get("categorical_column") or []
    if len(indices) != len(category_lists):
        raise InputError(
            f"The LightGBM model stores categories for {len(category_lists)} columns, but the "
            f"indices of {len(indices)}. Wrap it in a function that sets the column dtypes, and "
            "pass that as module:function."
        )
    return {
        index: ColumnType(categories=categories, is_categorical=True)
        for index, categories in zip(sorted(indices), category_lists, strict=True)
    }


def _get_xgboost_types(booster: Any) -> ColumnTypes:
    indices = [index for index, code in enumerate(booster.feature_types or []) if code == "c"]
    if not indices:
        return {}
    import_optional("pyarrow", "files")
    stored = None
    if hasattr(booster, "get_categories"):
        stored = booster.get_categories(export_to_arrow=True).to_arrow()
    if not stored or any(stored[index][1] is None for index in indices):
        raise InputError(
            f"The XGBoost model has categorical columns at indices {indices}, but doesn't store "
            "their category names. Train it on a DataFrame with XGBoost 3.1 or later, or wrap it "
            "in a function and pass that as module:function."
        )
    return {
        index: ColumnType(categories=stored[index][1].to_pylist(), is_categorical=True)
        for index in indices
    }


def _mark_categorical(types: ColumnTypes) -> ColumnTypes:
    """Require the `category` dtype for the columns with known categories."""
    return {
        index: replace(column_type, is_categorical=bool(column_type.categories))
        for index, column_type in types.items()
    }


def _build_encoder_type(categories: list[Any]) -> ColumnType:
    """Build a column type from the categories of an encoder, which may include None or NaN."""
    non_null = [value for value in categories if value is not None and value == value]
    return ColumnType(categories=non_null, missing_value=None if None in categories else np.nan)
