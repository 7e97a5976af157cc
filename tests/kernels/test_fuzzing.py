"""Each raw op on randomly damaged arguments: it raises if, and only if, they break its contract.

The ops' definitions say what there is to damage, so no input or attribute escapes. `make sanitize`
runs this file against a library built with AddressSanitizer.
"""

import collections
import contextlib
import types
import zlib

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tests.kernels.contracts import CONTRACTS, EITHER, SLOTS, TOO_LARGE
from tests.kernels.test_raw_ops import CENTERS, LIBRARY, OPS, UPDATE, call, in_place
from tests.support import FLOATS

ROUNDS, THOROUGH_ROUNDS = 500, 5000
SIZES = [0, 1, 2, 3, 4, 5, 9, 33]
INTEGERS = [-(2**63), -(2**32), -(2**31) - 1, -2, -1, 0, 1, 2, 3, 4, 5, 8, 9]
INTEGERS += [2**31, 2**32 + 1, 2**62, 2**63 - 1]
REALS = [np.nan, np.inf, -np.inf, -1, -1e-4, 0, 0.5, 1, 6e4]
TYPES = [*FLOATS, tf.int8, tf.uint8, tf.int32, tf.int64, tf.bool, tf.complex64, tf.string]
# Python checks types and attributes against the definition, and the kernel checks the rest.
REFUSALS = (tf.errors.InvalidArgumentError, tf.errors.ResourceExhaustedError, TypeError, ValueError)


class Arguments:
    """Those that `OPS` has for an op, as arrays and attributes that can be damaged."""

    def __init__(self, op, rng):
        self.op, self.rng = op, rng
        definition = op_def_registry.get("Flowext" + op.title().replace("_", ""))
        self.inputs = {each.name: each for each in definition.input_arg}
        self.specs = {each.name: each for each in definition.attr}
        given = OPS[op][1] | {"threads": 2, "variables": [CENTERS]}
        self.attributes = {name: given[name] for name in self.specs if name in given}
        # By an input's name and a place in it, because some inputs are lists.
        self.arrays = {}
        for name, each in self.inputs.items():
            members = (
                given[name] * self.pick([0, 1, 1, 1, 2, 3, 4])
                if each.number_attr
                else [given[name]]
            )
            for index, x in enumerate(members):
                x = tf.constant(x, None if each.type in (0, tf.resource) else each.type)
                self.arrays[name, index] = np.array(x.numpy(), x.dtype.as_numpy_dtype)
        if op == UPDATE:
            slots = sum(name == "variables" for name, _ in self.arrays) - 1
            fitting = [rule for rule in SLOTS if SLOTS[rule] == slots]
            self.attributes["rule"] = self.pick(fitting or SLOTS)

    def pick(self, options):
        options = list(options)
        return options[self.rng.integers(len(options))]

    def damage(self):
        ways = [self.rank, self.size, self.size_everywhere, self.value, self.dtype, self.attribute]
        self.pick([*ways, self.dtype_everywhere])(self.pick(self.arrays))

    def reshape(self, name, shape):
        x = self.arrays[name]
        source = x if x.size else np.full(1, b"" if x.dtype == object else 0, x.dtype)
        self.arrays[name] = np.resize(source, shape)

    def rank(self, name):
        shape = list(self.arrays[name].shape)
        if shape and self.rng.integers(2):
            del shape[self.rng.integers(len(shape))]
        else:
            shape.insert(self.rng.integers(len(shape) + 1), self.pick([0, 1, 1, 2]))
        self.reshape(name, shape)

    def size(self, name):
        if shape := list(self.arrays[name].shape):
            shape[self.rng.integers(len(shape))] = self.pick(SIZES)
        self.reshape(name, shape)

    def size_everywhere(self, name):
        old, new = self.pick(self.arrays[name].shape or [1]), self.pick(SIZES)
        for each, x in self.arrays.items():
            self.reshape(each, [new if size == old else size for size in x.shape])

    def value(self, name):
        x = self.arrays[name]
        if x.dtype == object:
            options = [b"", b"x", self.rng.bytes(40), b"\x0a\xff\xff\xff\xff\x0f"]
        else:
            options = np.array(INTEGERS if x.dtype.kind in "iub" else REALS).astype(x.dtype)
        if x.size:
            x.flat[self.rng.integers(x.size)] = self.pick(options)

    def dtype(self, name, dtype=None):
        x, dtype = self.arrays[name], dtype or self.pick(TYPES)
        if dtype == tf.string:
            self.arrays[name] = np.full(x.shape, b"1", object)
        else:
            numbers = np.ones(x.shape) if x.dtype == object else x.real.astype(float)
            self.arrays[name] = numbers.astype(dtype.as_numpy_dtype)

    def dtype_everywhere(self, name):
        def group(key):
            return self.inputs[key[0]].type_attr or key[0]

        dtype = self.pick(FLOATS + TYPES)
        for each in self.arrays:
            if group(each) == group(name):
                self.dtype(each, dtype)

    def attribute(self, _):
        name = self.pick(self.attributes)
        options = {"int": INTEGERS, "type": TYPES, "float": REALS, "bool": [False, True]}
        options["string"] = [*SLOTS, "", "Adam", "sgd\0"]
        self.attributes[name] = self.pick(options[self.specs[name].type])

    def fit_the_definition(self):
        values = dict(self.attributes)
        for (name, _), x in self.arrays.items():
            each, dtype = self.inputs[name], tf.as_dtype(x.dtype)
            wanted = each.type or values.setdefault(each.type_attr, dtype)
            if wanted not in (dtype, tf.resource):
                return False
        for name, members in self.by_input(np.asarray).items():
            if isinstance(members, list):
                values[self.inputs[name].number_attr] = len(members)
        for name, value in values.items():
            spec = self.specs[name]
            if spec.has_minimum and value < spec.minimum:
                return False
            if spec.type == "type" and value.as_datatype_enum not in spec.allowed_values.list.type:
                return False
        return True

    def by_input(self, convert):
        found = {name: [] for name in self.inputs}
        for (name, _), x in self.arrays.items():
            found[name].append(
                tf.Variable(x) if convert is tf.constant and name == "variables" else convert(x)
            )
        return {name: x if self.inputs[name].number_attr else x[0] for name, x in found.items()}

    def verdict(self):
        given = types.SimpleNamespace(**self.by_input(np.asarray), **self.attributes)
        return self.fit_the_definition() and CONTRACTS[self.op](given)

    def are_accepted(self):
        tensors = self.by_input(tf.constant)
        try:
            call(self.op, **tensors, **self.attributes)
        except (*REFUSALS, tf.errors.FailedPreconditionError):
            for index, variable in enumerate(tensors.get("variables", [])):
                before = self.arrays["variables", index]
                assert before.dtype == object or variable.numpy().tobytes() == before.tobytes()
            return False
        return True


def test_every_op_has_a_contract():
    assert CONTRACTS.keys() == OPS.keys()  # `test_raw_ops.py` holds those to the registered ops.


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", [pytest.param(op, marks=[in_place] * (op == UPDATE)) for op in OPS])
def test_an_op_raises_exactly_when_its_contract_is_broken(op, thorough):
    outcomes = collections.Counter()
    for index in range(THOROUGH_ROUNDS if thorough else ROUNDS):
        rng = np.random.default_rng([zlib.crc32(op.encode()), index])
        arguments = Arguments(op, rng)
        for _ in range(arguments.pick([1, 1, 2, 3])):
            arguments.damage()
        if (verdict := arguments.verdict()) is TOO_LARGE:
            continue
        with LIBRARY.using(arguments.pick(LIBRARY.instruction_sets)):
            accepted = arguments.are_accepted()
        assert verdict is EITHER or accepted == bool(verdict), (index, vars(arguments))
        outcomes[accepted] += 1
    assert min(outcomes[True], outcomes[False]) > outcomes.total() / 20


@pytest.mark.parametrize("op", [op for op in OPS if op != UPDATE])
@pytest.mark.parametrize("huge", [2**31, 2**62, 2**63 - 1])
def test_an_empty_tensor_may_have_a_huge_axis(op, huge):
    """Its size is zero, so TensorFlow allows it, while a product of its other sizes overflows."""

    def emptied(x):
        if np.ndim(x) == 0:
            return x
        if isinstance(x, list) and np.ndim(x) > 1:
            return [emptied(member) for member in x]
        return tf.reshape(tf.constant(np.ravel(x))[:0], [0, *[huge] * (np.ndim(x) - 1)])

    given = {name: emptied(x) for name, x in OPS[op][1].items() if name != "stream"}
    given |= {"width": huge} if "width" in given else {}
    if op == "batch_moments":  # It gives a value for each channel, even without rows.
        given["x"] = tf.reshape(given["x"], [huge, 0])
    with contextlib.suppress(*REFUSALS):
        results = tf.nest.flatten(call(op, **given))
        assert all(x.shape.rank == 0 or 0 in x.shape for x in results)


@in_place
@pytest.mark.parametrize("wrong", ["unassigned", "destroyed", "table", "repeated"])
def test_the_update_refuses_a_handle_that_it_cannot_write(wrong):
    centers = tf.Variable(CENTERS)
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    named = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=CENTERS.shape, shared_name=wrong)
    if wrong == "destroyed":
        tf.raw_ops.AssignVariableOp(resource=named, value=CENTERS)
        tf.raw_ops.DestroyResourceOp(resource=named)
    handle = {"table": table.resource_handle, "repeated": centers.handle}.get(wrong, named)
    with pytest.raises(tf.errors.OpError):
        call(UPDATE, [centers, types.SimpleNamespace(handle=handle)], rule="momentum")
    np.testing.assert_array_equal(centers.numpy(), CENTERS)
