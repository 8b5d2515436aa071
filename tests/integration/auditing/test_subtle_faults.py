"""A small seeded version of each family of subtle faults, and of sound methods that once failed."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import IntegratedGradients, Saliency

import xaudit

RNG = np.random.default_rng(0)
NAMES = ["income", "debt", "sex", "age", "unused", "tenure"]
WEIGHTS = np.array([3, -2, 1.5, 1, 0, 0.5])
BACKGROUND = pd.DataFrame(RNG.normal(size=(100, 6)), columns=NAMES)
X = pd.DataFrame(RNG.normal(size=(200, 6)), columns=NAMES)
VALUES = ((X - BACKGROUND.mean()) * WEIGHTS).to_numpy()
BASE_VALUE = BACKGROUND.mean() @ WEIGHTS
IS_TENTH = (np.arange(len(X)) % 10 == 0)[:, None]


def predict(rows):
    return np.asarray(rows) @ WEIGHTS


def run_audit(model, rows, methods, check="fidelity", **options):
    return xaudit.audit(
        model, rows, methods=methods, checks=[check], rosenfeld=False, progress=False, **options
    )


def get_verdicts(result):
    return result.verdicts.set_index("method")


# label: (values, a substring of the reason)
FAULTS = {
    "hidden": (VALUES * [1, 1, 0, 1, 1, 1], "of the measured effect and 0% of the attribution"),
    "swapped": (VALUES[:, [0, 2, 1, 3, 4, 5]], "debt has"),
    "moved to unused": (VALUES[:, [0, 1, 2, 4, 3, 5]], "age has"),
    "one sign": (VALUES * [1, 1, 1, -1, 1, 1], "slope on that effect is -"),
    "absolute": (np.abs(VALUES), "income has"),
    "cubed": (VALUES**3, "slope"),
    "signs only": (np.sign(VALUES) * np.abs(VALUES).mean(axis=0), "badly explained"),
    "negated rows": (np.where(IS_TENTH, -VALUES, VALUES), "of the 200 rows are badly explained"),
    "other rows": (np.where(IS_TENTH, np.roll(VALUES, 1, 0), VALUES), "badly explained"),
    "wrong base": ((VALUES, BASE_VALUE + 3), "miss the prediction"),
    "doubled": ((2 * VALUES, BASE_VALUE), "badly explained"),
    "doubled with a fitted base": ((2 * VALUES, predict(X) - 2 * VALUES.sum(1)), "badly explained"),
}
SOUND = {"exact": (VALUES, BASE_VALUE), "without units": 7 * VALUES, "shap": "shap"}


@pytest.fixture(scope="module")
def linear_audit():
    methods = SOUND | {label: values for label, (values, _) in FAULTS.items()}
    return run_audit(predict, X, methods, background=BACKGROUND)


@pytest.mark.parametrize("label", FAULTS)
def test_subtle_fault_fails_with_its_cause(linear_audit, label):
    verdict = get_verdicts(linear_audit).loc[label]
    assert verdict.verdict == "fail"
    assert FAULTS[label][1] in verdict.reason


def test_only_sound_methods_pass_and_are_recommended(linear_audit):
    assert set(get_verdicts(linear_audit).query("verdict == 'pass'").index) == set(SOUND)
    assert set(linear_audit.recommended.method) == set(SOUND)


def test_feature_scores_match_closed_form(linear_audit):
    scores = linear_audit.feature_scores.set_index(["method", "feature"])
    expected_shares = np.abs(VALUES).sum(axis=0) / np.abs(VALUES).sum()
    exact = scores.loc["exact"].loc[NAMES]
    np.testing.assert_allclose(exact.explained_share, expected_shares)
    np.testing.assert_allclose(exact.measured_share, expected_shares, atol=0.01)
    np.testing.assert_allclose(exact.slope.drop("unused"), 1, atol=0.05)
    assert list(scores.loc["hidden"].query("verdict == 'fail'").index) == ["sex"]
    assert scores.explained_share["hidden", "sex"] == 0


def test_row_scores_flag_only_the_negated_rows(linear_audit):
    scores = linear_audit.row_scores.query("method == 'negated rows'")
    assert scores.trusted[~IS_TENTH[:, 0]].all()
    is_large = np.linalg.norm(VALUES, axis=1) > predict(BACKGROUND).std() / 2
    assert not scores.trusted[IS_TENTH[:, 0] & is_large].any()


def test_row_error_is_independent_of_other_rows(linear_audit):
    row_indices = [150, 20, 3, 77, 40, 9]
    subset = run_audit(
        predict, X.iloc[row_indices], {"cubed": VALUES[row_indices] ** 3}, background=BACKGROUND
    )
    errors = linear_audit.row_scores.query("method == 'cubed'").error.to_numpy()
    assert errors[row_indices].any()
    np.testing.assert_allclose(subset.row_scores.error, errors[row_indices])


def test_row_error_is_independent_of_reference_of_other_rows():
    background = BACKGROUND + 2
    is_from_zeros = np.arange(len(X)) >= 40
    values = (X - np.outer(~is_from_zeros, background.mean())).to_numpy() * WEIGHTS
    values[0, 0] *= -1
    errors = [
        run_audit(
            predict, X[:count], {"mixed": values[:count]}, background=background
        ).row_scores.error.to_numpy()
        for count in (45, len(X))
    ]
    np.testing.assert_allclose(errors[0], errors[1][:45])
    assert errors[1][0] > 0.3 > errors[1][1:].max()


def test_wrong_sign_on_rare_predicted_class_fails():
    threshold = np.quantile(predict(X), 0.97)

    def classify(rows):
        return (predict(rows) - threshold)[:, None] * [-1, 1]

    values = np.where((predict(X) > threshold)[:, None], -VALUES, VALUES)
    result = run_audit(
        classify, X, {"wrong": values, "right": VALUES}, background=BACKGROUND, target=1
    )
    assert list(result.verdicts.verdict) == ["fail", "pass"]
    assert "6 rows predicted as 1" in result.verdicts.reason[0]


def test_noise_for_small_group_fails():
    is_minority = np.arange(len(X)) < 5
    values = np.where(
        is_minority[:, None], np.random.default_rng(1).normal(size=X.shape) * 2, VALUES
    )
    groups = np.where(is_minority, "minority", "majority")
    result = run_audit(predict, X, {"wrong": values}, background=BACKGROUND, groups=groups)
    assert result.verdicts.verdict[0] == "fail"
    assert "5 rows in group minority" in result.verdicts.reason[0]


def test_exact_values_of_decoy_model_fail():
    real_sums = pd.concat([X, BACKGROUND]).to_numpy().sum(axis=1).round(8)

    def predict_decoy(rows):
        is_real = np.isin(rows.to_numpy().sum(axis=1).round(8), real_sums)
        return np.where(is_real, rows.sex, rows.income)

    result = run_audit(predict_decoy, X, ["shap"], background=BACKGROUND)
    assert result.verdicts.verdict[0] == "fail"
    assert "differently on real rows" in result.verdicts.reason[0]


def test_too_few_rows_to_see_row_faults_do_not_pass():
    result = run_audit(predict, X[:20], ["shap"], background=BACKGROUND)
    assert result.verdicts.verdict[0] == "inconclusive"
    assert "at least 29 rows" in result.verdicts.reason[0]


def test_constant_values_fail_on_row_blocks_sorted_by_subpopulation():
    rows = np.random.default_rng(2).normal(size=(8192, 4)) * [0.1, 0.1, 20, 20]
    rows[:, :2] += np.repeat([[6, 1], [1, 6]], 4096, axis=0)
    methods = {"constant": np.tile([1.0, 1, 0, 0], (len(rows), 1))}
    background = BACKGROUND.to_numpy()[:, :4]
    result = run_audit(lambda rows: rows[:, 0] + rows[:, 1], rows, methods, background=background)
    assert result.verdicts.verdict[0] == "fail"


@pytest.mark.parametrize("method", ["gradient", "saliency"])
def test_hidden_feature_fails_for_other_meanings(method):
    meaning = "sensitivity" if method == "gradient" else "importance"
    values = np.tile(WEIGHTS, (len(X), 1)) if method == "gradient" else np.abs(VALUES)
    methods = {
        "right": xaudit.wrap(values, meaning=meaning),
        "hidden": xaudit.wrap(values * [1, 1, 0, 1, 1, 1], meaning=meaning),
    }
    result = run_audit(predict, X, methods, background=BACKGROUND)
    assert list(result.verdicts.verdict) == ["pass", "fail"]
    assert result.verdicts.reason[1].startswith("sex has")


def test_hidden_fourth_strongest_word_of_each_text_fails():
    rng = np.random.default_rng(7)
    weights = {f"w{index}": rng.normal() ** 3 for index in range(1000)}
    texts = [" ".join(rng.choice(list(weights), 10)) for _ in range(60)]

    def read_weights(texts):
        return [[weights[word] for word in text.split()] for text in texts]

    def hide_fourth(model, texts, target):
        values = np.array(read_weights(texts))
        return values * (np.argsort(np.argsort(-np.abs(values))) != 3)

    result = run_audit(
        lambda texts: [sum(row, 0.0) for row in read_weights(texts)], texts, ["shap", hide_fourth]
    )
    assert result.verdicts.verdict.tolist() == ["pass", "fail"]
    assert "The word of rank 4 has" in result.verdicts.reason[1]


def test_hidden_word_is_named():
    weights = {"good": 2, "bad": -2, "never": -1.5, "fine": 1, "the": 0, "film": 0.3, "was": 0}
    rng = np.random.default_rng(3)
    texts = [" ".join(rng.choice(list(weights), 5)) for _ in range(60)]

    def score_texts(texts):
        return [sum(weights[word] for word in text.split()) * 1.0 for text in texts]

    def hide_word(model, texts, target):
        return [[weights[word] * (word != "never") for word in text.split()] for text in texts]

    result = run_audit(score_texts, texts, ["occlusion", hide_word])
    assert list(result.verdicts.verdict) == ["pass", "fail"]
    assert result.verdicts.reason[1].startswith("'never' has")


@pytest.fixture(scope="module")
def image_setting():
    generator = torch.Generator().manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(144, 1))
    network[1].weight.data = torch.randn(1, 144, generator=generator)
    return network, torch.rand(40, 1, 12, 12, generator=generator) + 1


def test_each_method_is_judged_against_its_own_reference(image_setting):
    network, images = image_setting

    def hide_corner(model, images, target):
        values = images * model[1].weight.detach().reshape(12, 12)
        values[..., :6, :6] = 0
        return values

    methods = {
        "undeclared": xaudit.wrap(IntegratedGradients, n_steps=2),
        "declared": xaudit.method("integrated_gradients", baseline=3),
        "hidden": hide_corner,
    }
    verdicts = get_verdicts(run_audit(network, images, methods))
    assert list(verdicts.verdict) == ["pass", "pass", "fail"]
    assert "against zeros" in verdicts.reason["undeclared"]
    assert "against a baseline of 3" in verdicts.reason["declared"]


def test_scheme_overrides_reference_of_every_method(image_setting):
    methods = [xaudit.method("integrated_gradients", baseline=0), "deeplift"]
    for scheme, expected in {"zeros": ["pass", "fail"], "mean": ["fail", "pass"]}.items():
        assert list(run_audit(*image_setting, methods, scheme=scheme).verdicts.verdict) == expected
    with pytest.raises(xaudit.InputError, match="removal scheme 'zero'"):
        run_audit(*image_setting, methods, scheme="zero")


def test_exact_values_on_rare_flags_are_stable():
    rng = np.random.default_rng(4)
    flags = pd.DataFrame(rng.random((400, 40)) < 0.02).astype(int)
    weights = rng.normal(size=40)

    def explain_exactly(model, rows, target):
        return (rows - flags.mean()).to_numpy() * weights

    def add_input_noise(model, rows, target):
        phases = rows.to_numpy() @ np.arange(1, 41)
        return np.sin(np.outer(phases + 1, np.arange(1, 41)) * 1e3)

    methods = [explain_exactly, add_input_noise]
    result = run_audit(
        lambda rows: rows.to_numpy() @ weights,
        flags[:100],
        methods,
        "stability",
        background=flags,
        radius=0.5,
    )
    assert list(result.verdicts.verdict) == ["pass", "fail"]
    assert "beyond the effects' own change" in result.verdicts.reason[0]


def test_binned_lime_passes_where_bins_hold_the_model():
    cut_points = BACKGROUND.median().to_numpy()
    result = run_audit(
        lambda rows: np.sign(rows.to_numpy() - cut_points) @ WEIGHTS,
        X,
        ["lime"],
        background=BACKGROUND,
    )
    assert result.verdicts.verdict[0] == "pass"


def test_feature_hidden_in_one_group_fails():
    groups = np.where(np.arange(len(X)) < 25, "minority", "majority")
    values = np.where(groups[:, None] == "minority", VALUES * [1, 1, 1, 1, 1, 0], VALUES)
    result = run_audit(predict, X, {"wrong": values}, background=BACKGROUND, groups=groups)
    assert result.verdicts.verdict[0] == "fail"
    assert result.verdicts.reason[0].startswith("In the rows in group minority, tenure has")


def test_importance_of_unused_feature_fails():
    values = xaudit.wrap(np.abs(VALUES[:, [0, 1, 2, 3, 1, 5]]), meaning="importance")
    result = run_audit(predict, X, {"wrong": values}, background=BACKGROUND)
    assert result.verdicts.verdict[0] == "fail"
    assert result.verdicts.reason[0].startswith("unused has 0% of the measured effect")


def test_absolute_saliency_of_linear_model_passes_and_wrong_magnitudes_fail():
    scales = np.array([1, 10, 0.1, 1, 1, 3])
    rows, background = ((table * scales).to_numpy(np.float32) for table in (X, BACKGROUND))
    network = torch.nn.Linear(6, 1).eval()
    network.weight.data = torch.tensor((WEIGHTS / scales)[None], dtype=torch.float32)
    magnitudes = np.tile(np.abs(WEIGHTS / scales), (len(rows), 1))
    faults = {
        "hidden": magnitudes * [1, 1, 0, 1, 1, 1],
        "reversed": magnitudes[:, ::-1],
        "constant": np.tile(1 / scales, (len(rows), 1)),
    }
    methods = {label: xaudit.wrap(values, meaning="importance") for label, values in faults.items()}
    methods["saliency"] = xaudit.wrap(Saliency)
    result = run_audit(network, rows, methods, background=background)
    expected = dict.fromkeys(faults, "fail") | {"saliency": "pass"}
    assert get_verdicts(result).verdict.to_dict() == expected
    result = run_audit(network, rows, [xaudit.wrap(Saliency)], "stability", background=background)
    assert result.verdicts.verdict[0] == "pass", result.verdicts.reason[0]


@pytest.mark.parametrize("seed", range(3))
def test_exact_values_match_effects_with_heavy_tailed_background(seed):
    rows = np.random.default_rng(seed).normal(size=(700, 4))
    result = run_audit(
        lambda rows: np.exp(2 * rows[:, 0]) + rows[:, 1:].sum(axis=1),
        rows[:200],
        ["shap"],
        background=rows[200:],
    )
    assert result.verdicts.verdict[0] != "fail"
    assert result.row_scores.trusted.all()
    assert set(result.feature_scores.verdict) == {"pass"}


def test_binned_lime_passes_on_balanced_flags():
    flags = (np.random.default_rng(5).random((600, 6)) < 0.5) * 1.0
    result = run_audit(predict, flags[:200], ["lime"], background=flags[200:])
    assert result.verdicts.verdict[0] == "pass", result.verdicts.reason[0]


def test_gradcam_passes_where_its_coarse_map_is_right():
    """The model's score is the area of a bright square, which the pooled feature map locates."""
    rng = np.random.default_rng(6)
    images = rng.normal(0, 0.1, size=(40, 1, 24, 24)).astype("f4")
    for image, (y, x, decoy_y, decoy_x) in zip(images, rng.integers(18, size=(40, 4)), strict=True):
        image[0, decoy_y : decoy_y + 6, decoy_x : decoy_x + 6] = -3
        image[0, y : y + 6, x : x + 6] = 1
    nn = torch.nn
    layers = nn.Conv2d(1, 1, 4, 4, bias=False), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network = nn.Sequential(*layers)
    nn.init.ones_(network[0].weight)
    result = run_audit(network, images, ["gradcam"], scheme="zeros")
    assert result.verdicts.verdict[0] == "pass", result.verdicts.reason[0]


def test_unbinned_lime_on_indices_is_undecided_until_they_are_categorical():
    table = pd.DataFrame(np.random.default_rng(6).integers(20, size=(300, 3)), columns=NAMES[:3])
    method = xaudit.method("lime", binned=False, samples=1000)
    verdicts = [
        run_audit(
            lambda rows: np.asarray(rows, dtype=int) % 2 @ WEIGHTS[:3],
            rows[:60],
            [method],
            background=rows[60:],
        ).verdicts.iloc[0]
        for rows in (table, table.astype("category"))
    ]
    assert verdicts[0].verdict == "inconclusive"
    assert "categorical dtype" in verdicts[0].reason
    assert verdicts[1].verdict == "pass", verdicts[1].reason


def test_several_tables_have_the_limits_of_one_table(linear_audit):
    result = run_audit(
        lambda left, right: predict(np.hstack([left, right])),
        tuple(np.hsplit(X.to_numpy(), [2])),
        {"exact": tuple(np.hsplit(VALUES, [2]))},
        background=tuple(np.hsplit(BACKGROUND.to_numpy(), [2])),
    )
    assert result.verdicts.verdict[0] == "pass"
    assert result.metadata["tolerances"]["exact"] == linear_audit.metadata["tolerances"]["exact"]


@pytest.mark.parametrize("seed", [2, 3])
def test_exact_values_do_not_fail_if_one_background_row_holds_an_interaction(seed):
    table = np.random.default_rng(seed).normal(size=(300, 3))
    table[:, 0] = np.arange(300) == 299

    def predict_with_interaction(rows):
        return 100 / 3 * rows[:, 0] * rows[:, 1] + rows[:, 2]

    options = {"background": table[200:], "seed": seed}
    exact = xaudit.explain(predict_with_interaction, table[:200], "shap", exact=True, **options)
    run = partial(run_audit, predict_with_interaction, table[:200], **options)
    [verdict] = run(exact).verdicts.itertuples()
    assert verdict.verdict == "inconclusive"
    assert "8 times the draws" in verdict.reason
    negated = replace(exact, values=np.where(IS_TENTH, -exact.values, exact.values))
    assert "times the draws" not in run(negated).verdicts.reason[0]
    assert run(negated).verdicts.verdict[0] == "fail"
    halved = replace(exact, values=exact.values + exact.values[:, 2:] * [0, 0.5, -0.5])
    assert run(halved).verdicts.verdict[0] == "fail"
