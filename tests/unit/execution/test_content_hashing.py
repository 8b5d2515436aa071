"""A hash depends on an object's content and code, and on nothing else."""

import subprocess
import sys
from functools import cached_property
from types import ModuleType

import pytest
from execution_helpers import INPUTS
from helpers import make_encoding_pipeline, make_mixed_table, train_mlp
from sklearn.ensemble import RandomForestClassifier

from xaudit.execution.hashing import ContentHasher
from xaudit.execution.shared import SharedResource

# Each source defines `model`, whose hash must depend on the placeholder VALUE.
LAZY_SOURCES = {
    "annotated class": """
class Model(abc.ABC):
    weight: float = VALUE
    def predict(self, x: Undefined) -> Model:
        return self.weight
model = Model()
""",
    "dataclass": """
@dataclasses.dataclass
class Model:
    weight: float | None = VALUE
    names: list[str] = dataclasses.field(default_factory=list)
model = Model()
""",
    "named tuple": """
class Model(typing.NamedTuple):
    weight: float = VALUE
model = Model()
""",
    "generic class with alias": """
class Model[T]:
    type Weights = list[T] | Undefined
    def predict[U](self, x: U) -> Weights:
        return VALUE
model = Model()
""",
    "wrapped method": """
class Wrapper:
    def __init__(self, function):
        functools.update_wrapper(self, function)
class Model(abc.ABC):
    @Wrapper
    def predict(x: int) -> int:
        return VALUE
model = Model.predict
""",
    "annotated function": "def model(x: Undefined) -> float:\n    return VALUE",
    "type statement": "type Weight = typing.Literal[VALUE]\nmodel = lambda x: Weight.__value__",
    "union": "Weight = typing.Literal[VALUE] | None\nmodel = lambda x: Weight",
    "empty cell": """
def build_model():
    return lambda x: VALUE if x else unbound
    unbound = 0
model = build_model()
""",
}


def compute_hash(value):
    return ContentHasher().compute_hash(value)


def build_model(source, value=1):
    namespace = {"__name__": "__main__"}
    imports = "import abc, dataclasses, functools, json, typing\n"
    exec(imports + source.replace("VALUE", str(value)), namespace)
    return namespace["model"]


def assert_hash_follows_argument(build_value):
    first, same, different = (compute_hash(build_value(argument)) for argument in (1, 1, 2))
    assert first == same
    assert first != different


def test_hash_follows_fitted_pipeline():
    X, score = make_mixed_table(200)

    def fit_pipeline(seed):
        forest = RandomForestClassifier(3, random_state=seed)
        return make_encoding_pipeline(forest).fit(X, score > 0)

    assert_hash_follows_argument(fit_pipeline)


def test_hash_follows_network_weights():
    assert_hash_follows_argument(lambda steps: train_mlp(INPUTS, INPUTS[:, 0], 1, steps=steps))


def test_hash_follows_global_that_function_reads():
    assert_hash_follows_argument(
        lambda limit: eval("lambda x: x > limit", {"__name__": "script", "limit": limit})
    )


@pytest.mark.parametrize(
    "source",
    [
        "import project.inner\nmodel = lambda x: project.inner.weight",
        "def model(x):\n    from project.inner import weight\n    return weight",
        "from project.inner import weight\nmodel = functools.cache(lambda x: weight)",
        "from project.inner import weight\nmodel = functools.wraps(json.loads)(lambda x: weight)",
        "import project.inner as i\nmodel = lambda x: model.weight\nmodel.weight = i.weight",
        "import project.inner as i\nmodel = (lambda module: lambda x: module.weight)(i)",
    ],
)
def test_hash_follows_value_read_from_user_module(source, monkeypatch):
    def build_with_weight(weight):
        package = ModuleType("project")
        package.inner = ModuleType("project.inner")
        package.inner.weight = weight
        monkeypatch.setitem(sys.modules, "project", package)
        monkeypatch.setitem(sys.modules, "project.inner", package.inner)
        return build_model(source)

    assert_hash_follows_argument(build_with_weight)


@pytest.mark.parametrize("name", LAZY_SOURCES)
def test_hash_follows_code_with_lazily_evaluated_names(name):
    assert_hash_follows_argument(lambda value: build_model(LAZY_SOURCES[name], value))


def test_hash_is_unchanged_by_evaluating_annotations():
    model = build_model(LAZY_SOURCES["annotated class"])
    expected = compute_hash(model)
    assert type(model).__annotations__ == {"weight": float}
    assert compute_hash(model) == expected


def test_hash_of_annotated_code_is_equal_in_another_process():
    script = (
        "import runpy, sys\n"
        "tests = runpy.run_path(sys.argv[1])\n"
        "for source in reversed(tests['LAZY_SOURCES'].values()):\n"
        "    print(tests['compute_hash'](tests['build_model'](source)))"
    )
    command = [sys.executable, "-c", f"import sys; sys.path = {sys.path!r}\n{script}", __file__]
    actual = subprocess.check_output(command, text=True).split()[::-1]
    assert actual == [compute_hash(build_model(source)) for source in LAZY_SOURCES.values()]


class Resource(SharedResource):
    def __init__(self, weight):
        self.weight = weight

    @cached_property
    def squared_weight(self):
        return self.weight**2


def test_shared_resource_hash_ignores_cached_properties():
    resource = Resource(2)
    assert resource.squared_weight == 4
    assert compute_hash(resource) == compute_hash(Resource(2))


def test_shared_resource_is_hashed_once_per_hasher():
    hasher = ContentHasher()
    resource = Resource(1)
    original_hash = hasher.compute_hash(resource)
    resource.weight = 2
    assert hasher.compute_hash(resource) == original_hash
    assert compute_hash(resource) != original_hash
