"""The shap library's KernelExplainer, without feature selection or a background summary."""

import numpy as np

from xaudit.arrays import FloatArray, iter_slices
from xaudit.execution.threads import map_in_threads
from xaudit.explainers.registry import register_explainer
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer


def _is_sampled(task: ExplanationTask, samples: int | None = None) -> bool:
    library_default = 2 * task.feature_count + 2048
    return 2**task.feature_count - 2 > (samples or library_default)


@register_explainer("kernel_shap", is_external=True, min_block_rows=4, is_sampled=_is_sampled)
def compute_kernel_shap(task: ExplanationTask, samples: int | None = None) -> Explanation:
    """Compute Kernel SHAP values for all features, against the whole background.

    shap receives coalition masks, not rows, so it can't misread a dtype or build a huge batch.

    Args:
        task: The rows to explain.
        samples: The number of coalitions; None for shap's default.

    Returns:
        Contributions. Their error is unknown if the coalitions are sampled.
    """
    import shap

    feature_count = task.feature_count
    if samples is not None:
        check_integer("samples", samples, minimum=feature_count + 1)
    games = [
        (weight, task.build_game(inputs)) for weight, inputs in task.background.weighted_subsets
    ]

    def explain_row(row_slice: slice) -> FloatArray:
        row_games = [(weight, game.select_rows(row_slice)) for weight, game in games]
        np.random.seed(task.seed % 2**32)  # noqa: NPY002  (the same draws for every row)
        explainer = shap.KernelExplainer(
            lambda masks: sum(
                weight * game.average_over_baselines(masks > 0.5)[0] for weight, game in row_games
            ),
            np.zeros((1, feature_count)),
        )
        options = {"nsamples": samples or "auto", "l1_reg": False, "silent": True}
        return explainer.shap_values(np.ones(feature_count), **options)

    values = np.array(map_in_threads(explain_row, iter_slices(len(task.inputs), 1), workers=1))
    return task.build_explanation(
        values,
        base_values=task.mean_background_score,
        error=None if _is_sampled(task, samples) else 0,
        reference=task.background,
    )
