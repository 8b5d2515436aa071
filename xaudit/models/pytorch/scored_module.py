"""A torch module followed by a target function."""

from typing import Any

import torch
from torch import Tensor

from xaudit.models.target_function import ScoredModel, TargetFunction, get_name


class ScoredModule(ScoredModel, torch.nn.Module):
    """Returns the (row_count, 1) scores of a module, and has its layer names and attributes."""

    def __init__(self, module: torch.nn.Module, target_function: TargetFunction) -> None:
        super().__init__()
        self.original_model = module
        self.target_function = target_function
        self.training = module.training
        self.__name__ = get_name(module)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        row_count = len(args[0] if args else next(iter(kwargs.values())))
        scores = self.compute_scores(self.original_model(*args, **kwargs), row_count)
        return scores if isinstance(scores, Tensor) else torch.tensor(scores)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Omit this wrapper, so that layers and parameters keep the names that the user knows."""
        return self.original_model.named_modules(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "original_model":
                raise
            return getattr(self.original_model, name)
