"""Modules that write state during the forward pass and then read it back."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

import xaudit
from xaudit import InputError

torch = pytest.importorskip("torch")
nn = torch.nn

X = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
WEIGHTS = np.array([1, -2, 3, 0.5], np.float32)
GLOBAL_STATE = {}


def skip_write(module, output):
    """Write nothing, for modules whose state is written by a hook."""


def write_attribute(module, output):
    module.last_output = output


def read_attribute(module, row_count):
    return module.last_output


def append_to_history(module, output):
    module.history.append(output)


def read_history(module, row_count):
    return module.history[-1]


class StatefulModule(nn.Module):
    """A linear model that calls `write(self, output)` and returns `read(self, row_count)`."""

    def __init__(self, write, read):
        super().__init__()
        self.body = nn.Linear(4, 1, bias=False)
        self.body.weight.data[:] = torch.tensor(WEIGHTS)
        self.write = write
        self.read = read
        self.last_output = None
        self.cache = SimpleNamespace(by_name={})
        self.history = []
        self.register_buffer("output_buffer", torch.zeros(32_768, 1))

    def forward(self, x):
        self.write(self, self.body(x))
        time.sleep(0.002)  # Lets another thread run between the write and the read.
        return self.read(self, len(x))


def build_with_attribute():
    return StatefulModule(write_attribute, read_attribute)


def build_with_submodule_attribute():
    return StatefulModule(
        lambda module, output: write_attribute(module.body, output),
        lambda module, _: module.body.last_output,
    )


def build_with_list():
    return StatefulModule(append_to_history, read_history)


def build_with_nested_object():
    return StatefulModule(
        lambda module, output: module.cache.by_name.update(output=output),
        lambda module, _: module.cache.by_name["output"],
    )


def build_with_buffer():
    return StatefulModule(
        lambda module, output: module.output_buffer[: len(output)].copy_(output.detach()),
        lambda module, row_count: module.output_buffer[:row_count].clone(),
    )


def build_with_hook_closure():
    module = StatefulModule(skip_write, read_attribute)
    module.body.register_forward_hook(lambda _, __, output: setattr(module, "last_output", output))
    return module


def build_with_hook_default_argument():
    module = StatefulModule(skip_write, read_history)
    module.body.register_forward_hook(
        lambda _, __, output, history=module.history: history.append(output)
    )
    return module


def build_with_closure_attribute():
    module = StatefulModule(None, read_attribute)
    module.write = lambda _, output: setattr(module, "last_output", output)
    return module


def build_with_closure_in_tuple():
    module = StatefulModule(lambda self, output: self.callbacks[0](output), read_attribute)
    module.callbacks = (lambda output: setattr(module, "last_output", output),)
    return module


def build_with_global_variable():
    module = StatefulModule(skip_write, lambda _, __: GLOBAL_STATE["output"])
    module.body.register_forward_hook(lambda _, __, output: GLOBAL_STATE.update(output=output))
    return module


def build_with_nonlocal_variable():
    last_output = None

    def record_output(_, __, output):
        nonlocal last_output
        last_output = output

    module = StatefulModule(skip_write, lambda _, __: last_output)
    module.body.register_forward_hook(record_output)
    return module


MODULE_BUILDERS = [
    build_with_attribute,
    build_with_submodule_attribute,
    build_with_list,
    build_with_nested_object,
    build_with_buffer,
    build_with_hook_closure,
    build_with_hook_default_argument,
    build_with_closure_attribute,
    build_with_closure_in_tuple,
    build_with_global_variable,
    build_with_nonlocal_variable,
]


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("build_module", MODULE_BUILDERS)
def test_parallel_shap_is_exact_and_does_not_mutate_stateful_module(build_module, is_training):
    module = build_module().train(is_training)
    options = {"background": X[:20], "memory_mb": 0.02, "workers": 4}
    values = xaudit.explain(module, X[:60], "shap", **options).values
    np.testing.assert_allclose(values, (X[:60] - X[:20].mean(axis=0)) * WEIGHTS, atol=1e-5)
    assert module.last_output is None
    assert module.history == []
    assert module.cache.by_name == {}
    assert not hasattr(module.body, "last_output")
    assert not module.output_buffer.any()


@pytest.mark.parametrize("build_module", [build_with_attribute, build_with_hook_closure])
def test_audit_of_stateful_module_matches_stateless_module(build_module):
    options = {"methods": "gradient", "permutations": 4, "rosenfeld": False, "progress": False}
    actual = xaudit.audit(build_module().eval(), X[:40], **options)
    expected = xaudit.audit(nn.Sequential(build_module().body).eval(), X[:40], **options)
    assert actual.verdicts.verdict.equals(expected.verdicts.verdict)
    np.testing.assert_allclose(
        actual.scores["mean"].iloc[0], expected.scores["mean"].iloc[0], rtol=1e-5
    )


def test_module_whose_output_depends_on_call_history_is_rejected():
    module = StatefulModule(append_to_history, lambda self, _: self.history[-1] * len(self.history))
    with pytest.raises(InputError, match="earlier calls"):
        xaudit.explain(module.eval(), X, "gradient")
    assert module.history == []


def test_module_is_not_mutated_when_forward_raises():
    module = StatefulModule(append_to_history, lambda _, __: 1 / 0)
    with pytest.raises(InputError, match="ZeroDivisionError"):
        xaudit.explain(module.eval(), X, "gradient")
    assert module.history == []
