"""Audits of a CNN on images."""

import numpy as np
import pytest
from image_fixtures import IMAGES, build_cnn
from torch_fixtures import torch

import xaudit
from xaudit import metrics


@pytest.mark.parametrize("features", ["pixels", "patches", "superpixels"])
def test_every_attribution_metric_is_scored_or_reported_as_inapplicable(features):
    metric_names = [
        name
        for name, metric in metrics.METRICS.items()
        if metric.cost != "retrains" and metric.explains in (None, ("attribution",))
    ]
    result = xaudit.audit(
        build_cnn(),
        IMAGES,
        methods=["deeplift", "gradient", "gradcam"],
        features=features,
        metrics=metric_names,
        truth=IMAGES[:, 0] > 0.7,
        perturbations=2,
        progress=False,
    )
    skipped_checks = result.verdicts.check[result.verdicts.verdict == "not_run"]
    assert set(skipped_checks) == {"data_randomization"}
    assert not result.not_scored.reason.str.contains("Error").any(), result.not_scored.values
    assert {"pointing_game", "irof", "infidelity"} <= set(result.scores.metric)


def test_fit_head_retrains_only_last_layer():
    cnn = build_cnn()
    received_models = []

    def record_model(model, images, target):
        received_models.append(model)
        return xaudit.explain(model, images, "gradient", target=target)

    options = {"checks": "data_randomization", "permutations": 2, "progress": False}
    train = IMAGES, np.arange(6) % 3
    result = xaudit.audit(cnn, IMAGES, train=train, fit="head", methods=[record_model], **options)
    retrained_models = [model for model in dict.fromkeys(received_models) if model is not cnn]
    assert len(retrained_models) == 2
    assert all(torch.equal(model[3].weight, cnn[3].weight) for model in retrained_models)
    assert not any(torch.equal(model[6].weight, cnn[6].weight) for model in retrained_models)
    assert "only the head, '6'" in result.settings["retraining"]

    prefitted = xaudit.audit(cnn, IMAGES, fit=retrained_models, methods=["gradient"], **options)
    assert "the models given" in prefitted.settings["retraining"]
    assert prefitted.verdicts.verdict[0] != "not_run"
