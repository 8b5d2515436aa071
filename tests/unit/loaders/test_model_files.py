"""Loading of models from the files that their libraries write."""

import pickle
from zipfile import ZipFile

import joblib
import numpy as np
import pytest
from helpers import make_encoding_pipeline
from loader_helpers import make_categorical_table
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import xaudit
from xaudit import InputError
from xaudit.loaders.datasets import DataSource, ReadOptions, read_datasets
from xaudit.loaders.models import infer_schema, load_model


def save_forest(table, y, path):
    model = make_encoding_pipeline(RandomForestClassifier(5, random_state=0)).fit(table, y)
    pytest.importorskip("skops.io").dump(model, path)
    return model.predict_proba(table)


def save_pickle(table, y, path):
    table = table.astype({"code": "category"})
    model = HistGradientBoostingClassifier(max_iter=5).fit(table, y)
    joblib.dump(model, path)
    return model.predict_proba(table)


def save_xgboost(table, y, path):
    table = table.astype({"code": "category"})
    model = pytest.importorskip("xgboost").XGBClassifier(n_estimators=5, enable_categorical=True)
    model.fit(table, y).save_model(path)
    return model.predict_proba(table)


def save_lightgbm(table, y, path):
    table = table.astype({"code": "category"})
    model = pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=5, verbose=-1)
    model.fit(table, y).booster_.save_model(path)
    return model.predict_proba(table)


def save_catboost(table, y, path):
    options = {"verbose": 0, "allow_writing_files": False, "cat_features": ["code"]}
    model = pytest.importorskip("catboost").CatBoostClassifier(5, **options).fit(table, y)
    model.save_model(str(path))
    return model.predict_proba(table)


def save_onnx(table, y, path):
    steps = make_column_transformer((StandardScaler(), ["net pay"]), (OneHotEncoder(), ["code"]))
    model = make_pipeline(steps, LogisticRegression()).fit(table, y)
    path.write_bytes(
        pytest.importorskip("skl2onnx")
        .to_onnx(model, table[:1].astype({"net pay": "float32", "code": object}))
        .SerializeToString()
    )
    return model.predict_proba(table)


@pytest.mark.parametrize(
    ("save_model", "name"),
    [
        (save_forest, "m.skops"),
        (save_pickle, "m.joblib"),
        (save_xgboost, "m.json"),
        (save_xgboost, "m.ubj"),
        (save_lightgbm, "m.txt"),
        (save_catboost, "m.cbm"),
        (save_onnx, "m.onnx"),
    ],
)
def test_loaded_model_reproduces_predictions_and_rejects_truncated_file(save_model, name, tmp_path):
    table, y = make_categorical_table()
    expected = save_model(table, y, tmp_path / name)[:, 1]
    model = load_model(str(tmp_path / name), allow_pickle=name == "m.joblib")
    # The file lacks one category, so codes inferred from the file would be wrong.
    row_indices = np.flatnonzero(table.code != "007")[:25]
    table.assign(y=y).iloc[row_indices, ::-1].to_csv(tmp_path / "t.csv", index=False)
    sources = {"data": DataSource(str(tmp_path / "t.csv"), "y")}
    dataset = read_datasets(sources, infer_schema(model), ReadOptions())["data"]
    explanation = xaudit.explain(
        pickle.loads(pickle.dumps(model)), dataset.X, target=1, output="probability"
    )
    np.testing.assert_allclose(explanation.prediction, expected[row_indices], atol=1e-5)
    assert np.ptp(expected[row_indices]) > 0.05

    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:700])
    with pytest.raises(InputError, match=name):
        load_model(str(tmp_path / name), allow_pickle=True)


def test_torch_files_load_only_as_modules_with_dynamic_batch_size(tmp_path):
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2)).eval()
    inputs = torch.rand(6, 3)
    shapes = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(net, (inputs,), dynamic_shapes=shapes), tmp_path / "a.pt2"
    )
    torch.save(net, tmp_path / "a.pt")
    expected = xaudit.explain(net, inputs, "integrated_gradients").values
    for name in ("a.pt2", "a.pt"):
        with pytest.raises(InputError, match="--allow-pickle"):
            load_model(str(tmp_path / name))
        model = pickle.loads(pickle.dumps(load_model(str(tmp_path / name), allow_pickle=True)))
        np.testing.assert_allclose(
            xaudit.explain(model, inputs, "integrated_gradients").values, expected, atol=1e-6
        )
        result = xaudit.audit(model, inputs, methods=["gradient"], checks=["model_randomization"])
        assert result.verdicts.verdict[0] != "not_run"
    torch.export.save(torch.export.export(net, (inputs,)), tmp_path / "fixed.pt2")
    torch.save(net.state_dict(), tmp_path / "weights.pth")
    for name, cause in {
        "fixed.pt2": "dynamic_shapes",
        "weights.pth": "contains a state dict",
    }.items():
        with pytest.raises(InputError, match=cause):
            load_model(str(tmp_path / name), allow_pickle=True)


@pytest.mark.parametrize("name", ["scripted.pt", "scripted.pth"])
def test_torchscript_archive_is_rejected_with_export_advice(name, tmp_path):
    pytest.importorskip("torch")
    with ZipFile(tmp_path / name, "w") as archive:  # torch can no longer write one
        for member in ("data.pkl", "constants.pkl", "code/__torch__.py", "version"):
            archive.writestr(f"scripted/{member}", "")
    with pytest.raises(InputError, match=r"TorchScript.*torch\.export"):
        load_model(str(tmp_path / name), allow_pickle=True)


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["m.pkl", "m.joblib", "m.pt", "m.json", "m.skops", "m.onnx", "m"])
def test_pickle_is_not_executed_without_flag_for_any_suffix(name, tmp_path):
    joblib.dump(TouchOnUnpickle(tmp_path / "ran"), tmp_path / name)
    with pytest.raises(InputError, match=r"runs any code.*--allow-pickle|Can't read"):
        load_model(str(tmp_path / name))
    assert not (tmp_path / "ran").exists()


def test_skops_file_is_rejected_with_untrusted_type_or_invalid_tree(tmp_path):
    skops = pytest.importorskip("skops.io")
    path = tmp_path / "m.skops"
    skops.dump({"step": make_categorical_table}, path)
    with pytest.raises(InputError, match=r"--trust loader_helpers\.make_categorical_table"):
        load_model(str(path))
    assert (
        load_model(str(path), trusted_types=["loader_helpers.make_categorical_table"])["step"]
        is make_categorical_table
    )
    forest = RandomForestClassifier(2, bootstrap=False).fit(np.eye(2), [0, 1])
    forest.estimators_[1].tree_.feature[0] = 2
    skops.dump(make_pipeline(forest), path)
    with pytest.raises(InputError, match="out of bounds"):
        load_model(str(path))


def test_xgboost_file_matches_estimator_after_early_stopping(tmp_path):
    xgboost = pytest.importorskip("xgboost")
    inputs = np.random.default_rng(0).normal(size=(60, 2))
    model = xgboost.XGBRegressor(early_stopping_rounds=9)
    model.fit(inputs, inputs[:, 0], eval_set=[(inputs, inputs[:, 0] / 2)], verbose=False)
    model.save_model(tmp_path / "model.json")
    explanation = xaudit.explain(load_model(str(tmp_path / "model.json")), inputs)
    np.testing.assert_allclose(explanation.prediction, model.predict(inputs), atol=1e-6)
