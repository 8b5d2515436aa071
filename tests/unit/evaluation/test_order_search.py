"""The search for the best removal order."""

import numpy as np

from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.order_search import search_best_values
from xaudit.tasks.builder import build_task


def test_search_ranks_relevant_region_first_for_many_pixels_without_gradients():
    background = np.random.default_rng(0).random((20, 1, 16, 16)) / 10
    images = background[:2].copy()
    images[..., :4, :4] = 1

    def predict(images):
        return images[..., :4, :4].sum(axis=(1, 2, 3))

    context = EvaluationContext(build_task(predict, images, background=background))
    values = search_best_values(context, "contribution", context.resolve_scheme("contribution"))
    values = values.reshape(2, 16, 16)
    assert values[:, :4, :4].min() > values[:, 8:, 8:].max()
