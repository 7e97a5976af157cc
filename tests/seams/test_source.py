"""Private names of TensorFlow and Keras are used only in `tf_seams`, and each is declared there."""

import ast
import functools
import importlib
import re
import sys
from pathlib import Path

import keras
import pytest

import tf_flowext
from tests.seams import hiding

ROOT = Path(tf_flowext.__file__).parent.parent
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text()
    for path in sorted((ROOT / "tf_flowext").rglob("*.py"))
}
TREES = {module: ast.parse(text) for module, text in SOURCES.items()}
SEAMS = {module for module in SOURCES if ".tf_seams." in module}
# The standard library documents these.
STANDARD = {"_asdict", "_fields", "_getframe", "_make", "_replace"}
PRIVATE_PATH = re.compile(
    r"\b(tensorflow|tf)\.(python|core|compiler|_\w+\b(?<!__)|__internal__)|keras\.src"
)


def is_private(name):
    return bool(re.fullmatch(r"_[a-z]\w*", name))


def defined(tree):
    """The private names that classes and modules define, or that methods set on `self`."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name("self" | "cls"), attr=name, ctx=ast.Store()):
                names.add(name)
            case ast.ClassDef(body=body) | ast.Module(body=body):
                names |= {each.name for each in body if isinstance(each, ast.FunctionDef)}
                fields = [each for each in body if isinstance(each, ast.Assign | ast.AnnAssign)]
                parts = [part for each in fields for part in ast.walk(each)]
                names |= {
                    x.id for x in parts if isinstance(x, ast.Name) and type(x.ctx) is ast.Store
                }
    return set(filter(is_private, names))


def used(tree):
    """The private attributes that are read or set, with a dot or through a string."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr" | "delattr"),
                [_, ast.Constant(str(name)), *_],
            ):
                names.add(name)
    return set(filter(is_private, names))


def private_imports(tree):
    paths = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                paths += [each.name for each in names]
            case ast.ImportFrom(module=module, names=names):
                paths += [f"{module}.{each.name}" for each in names]
            case ast.Attribute(value=ast.Name(owner), attr=name):
                paths.append(f"{owner}.{name}")
    return {path for path in paths if PRIVATE_PATH.search(path)}


@functools.cache
def private_names_of(kind):
    """What a class of TensorFlow or Keras defines, and what its file keeps on `self`."""
    text = Path(sys.modules[kind.__module__].__file__).read_text()
    kept = re.findall(r"""\bself(?:\.|, ["'])(_\w+)""", text)
    return set(filter(is_private, [*vars(kind), *kept]))


def inherited(kind, node):
    """The private names that the class `node` shares with its bases in TensorFlow or Keras."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith(("tensorflow", "keras"))]
    return (defined(node) | used(node)) & set().union(*map(private_names_of, bases))


def leaks(modules, find):
    return {module: sorted(found) for module in modules if (found := find(module))}


def test_no_file_imports_a_private_module():
    assert leaks(TREES, lambda module: private_imports(TREES[module])) == {}
    outside = TREES.keys() - SEAMS
    assert leaks(outside, lambda module: PRIVATE_PATH.findall(SOURCES[module])) == {}


def test_every_private_attribute_outside_the_seams_is_our_own():
    outside = TREES.keys() - SEAMS
    ours = STANDARD.union(*(defined(TREES[module]) for module in outside))
    assert leaks(outside, lambda module: used(TREES[module]) - ours) == {}


def test_no_subclass_outside_the_seams_overrides_or_uses_a_private_member():
    def find(module):
        nodes = [x for x in TREES[module].body if isinstance(x, ast.ClassDef) and x.bases]
        loaded = importlib.import_module(module.removesuffix(".__init__")) if nodes else None
        return set().union(*(inherited(getattr(loaded, node.name), node) for node in nodes))

    assert leaks(TREES.keys() - SEAMS, find) == {}


def test_the_seams_declare_each_private_name_that_they_use():
    declared = {name.attribute for name in hiding.NAMES}
    ours = set().union(*(defined(TREES[module]) for module in SEAMS))
    assert leaks(SEAMS, lambda module: used(TREES[module]) - ours - declared) == {}

    kinds = [keras.optimizers.SGD, keras.Model]
    bases = [base for kind in kinds for base in kind.__mro__[:-1]]
    theirs = set().union(*map(private_names_of, bases))
    assert leaks(SEAMS, lambda module: defined(TREES[module]) & theirs - declared) == {}


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("def _apply_weight_decay(self, variables): pass", "_apply_weight_decay"),
        ("def build(self): self._learning_rate = 1", "_learning_rate"),
        ("def key(self, x): return getattr(self, '_var_key')(x)", "_var_key"),
    ],
)
def test_the_check_finds_a_private_member(body, name):
    (node,) = ast.parse(f"class Leaky(SGD):\n    {body}").body
    assert inherited(keras.optimizers.SGD, node) == {name}


def test_the_check_finds_a_private_import():
    code = "from tensorflow import python\nimport keras.src\ntf.__internal__.x, tf.__version__"
    assert private_imports(ast.parse(code)) == {"tensorflow.python", "keras.src", "tf.__internal__"}
