"""Concept discovery in a complete audit, with plotting and saving."""

import numpy as np
from concept_helpers import IMAGE_BACKGROUND, IMAGE_INPUTS, train_image_network

import xaudit
from xaudit.report.concept_plot import plot_concepts


def test_ace_audit_discovers_color_concept_and_round_trips(tmp_path):
    result = xaudit.audit(
        train_image_network(),
        IMAGE_INPUTS,
        background=IMAGE_BACKGROUND[:12],
        target=1,
        methods=[xaudit.method("ace", layer="1", count=3)],
        checks=["fidelity", "stability"],
        perturbations=1,
        progress=False,
    )
    explanation = result.explanations["ace"]
    scores = result.scores.set_index("metric")["mean"]
    redness = [np.mean(patches[:, 0]) - np.mean(patches[:, 1:]) for patches in explanation.examples]
    assert np.argmax(redness) == explanation.summary.sensitivity.argmax()
    assert max(redness) > 0.1
    assert scores["seed_change"] == 0
    assert scores["concept_completeness"] > 0.8
    assert len(plot_concepts(explanation).axes[1].images) == 6 * len(explanation.concepts)

    result.save(tmp_path / "audit")
    loaded = xaudit.load(tmp_path / "audit").explanations["ace"]
    assert loaded.summary.equals(explanation.summary)
    np.testing.assert_array_equal(loaded.directions, explanation.directions)
    np.testing.assert_array_equal(loaded.examples, explanation.examples)
