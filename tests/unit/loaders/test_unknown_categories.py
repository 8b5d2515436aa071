"""A column none of whose values the model knows is refused, from a file and from a frame."""

import pytest
from helpers import make_encoding_pipeline
from loader_helpers import make_categorical_table
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import xaudit
from xaudit import InputError
from xaudit.loaders.datasets import DataSource, ReadOptions, read_datasets
from xaudit.loaders.models import infer_schema

MODELS = {
    "pipeline": lambda: make_encoding_pipeline(LogisticRegression()),
    "histogram": lambda: HistGradientBoostingClassifier(max_iter=2),
    "lightgbm": lambda: pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=2, verbose=-1),
}


@pytest.mark.parametrize("name", MODELS)
def test_column_of_only_unknown_categories_is_refused(name, tmp_path):
    table, y = make_categorical_table()
    table = table.astype({"code": "category"})
    model = MODELS[name]().fit(table, y)
    renamed = table.assign(code=table.code.cat.rename_categories("code {}".format))
    renamed.loc[0, "code"] = None
    renamed.to_csv(tmp_path / "t.csv", index=False)
    sources = {"data": DataSource(str(tmp_path / "t.csv"))}
    with pytest.raises(InputError, match=r"Every value of column 'code' in .*t\.csv is unknown"):
        read_datasets(sources, infer_schema(model), ReadOptions())
    with pytest.raises(InputError, match="Every value of column 'code' in X is unknown"):
        xaudit.explain(model, renamed, background=table)
    with pytest.raises(InputError, match="Every value of column 'code' in background is unknown"):
        xaudit.explain(model, table, background=renamed)
    assert len(xaudit.explain(model, renamed[1:2], background=table)) == 1
