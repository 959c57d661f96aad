"""Every registered op against stock TensorFlow: its declaration, and its results on the cases in op_cases/."""

import concurrent.futures
import copy
import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from harness import differential
from harness.tasks import SANITIZED
from op_credits import CREDITS

HERE = Path(__file__).parent
for module in sorted((HERE / "op_cases").glob("*.py")):
    importlib.import_module(f"op_cases.{module.stem}")

# The ops that TensorFlow has too.
OPS = [name for name in differential.declarations() if op_def_registry.get(name)]
# tests/python/test_embedding_ops.py runs these, and test_native.py runs StarRunGraph.
EMBEDDING_OPS = "Apply Create Export Handle Import Lookup PooledApply PooledLookup Remove Stats Sweep"
OWN_OPS = [*(f"HashEmbedding{name}" for name in EMBEDDING_OPS.split()), "StarRunGraph"]
# The plain build runs every case. A sanitised one runs an op's first few, and then a sample, to fit in CI.
ALWAYS_RUN, STRIDE = 8, 7 if SANITIZED else 1


def test_only_the_listed_ops_are_unknown_to_tensorflow():
    assert sorted(differential.declarations().keys() - OPS) == OWN_OPS


def argument_as_shown(argument):
    dtype = argument.type_attr or argument.type_list_attr or tf.as_dtype(argument.type).name
    count = f"{argument.number_attr} * " if argument.number_attr else ""
    return {"name": argument.name, "type": f"{'ref ' if argument.is_ref else ''}{count}{dtype}"}


def float_as_shown(number):
    assert np.float32(f"{number:g}") == np.float32(number), "paramctl shows too few digits to compare this default"
    return f"{number:g}"


# For each kind of attr, its field in an AttrValue and how paramctl shows a value.
KINDS = {
    "int": ("i", str),
    "bool": ("b", lambda flag: str(flag).lower()),
    "type": ("type", lambda number: tf.as_dtype(number).name),
    "float": ("f", float_as_shown),
    "string": ("s", lambda text: json.dumps(text.decode()).replace(r"\t", r"\x09")),
    "shape": ("shape", lambda shape: "?" if shape.unknown_rank else str([dim.size for dim in shape.dim])),
    "func": ("func", str),
}


def default_as_shown(attr):
    if not attr.HasField("default_value"):
        return None
    kind = attr.type.removeprefix("list(").removesuffix(")")
    field, show = KINDS[kind]
    if kind == attr.type:
        return show(getattr(attr.default_value, field))
    return f"[{', '.join(map(show, getattr(attr.default_value.list, field)))}]"


def latest_definition(name):
    """An op's definition with what TensorFlow has added to it since the tests' release, up to 2.21."""
    definition = copy.deepcopy(op_def_registry.get(name))
    if name == "TensorListGetItem" and not definition.input_arg[2].type_attr:
        definition.input_arg[2].type_attr = "Tshape"
        definition.attr.add(name="Tshape", type="type", default_value={"type": tf.int32.as_datatype_enum})
    return definition


@pytest.mark.parametrize("name", OPS)
def test_declaration_is_tensorflows(name):
    ours, theirs = differential.declarations()[name], latest_definition(name)
    assert ours["inputs"] == [argument_as_shown(argument) for argument in theirs.input_arg]
    assert ours["outputs"] == [argument_as_shown(argument) for argument in theirs.output_arg]
    our_attrs = {attr["name"]: attr for attr in ours["attrs"]}
    assert our_attrs.keys() == {attr.name for attr in theirs.attr}
    for attr in theirs.attr:
        our_attr = our_attrs[attr.name]
        assert our_attr["type"] == attr.type
        assert our_attr["default"] == default_as_shown(attr), attr.name
        assert (our_attr["minimum"] or 0) == attr.minimum, attr.name
        if "string" in attr.type:
            assert sorted(our_attr["allowed"]) == sorted(choice.decode() for choice in attr.allowed_values.list.s)


def test_every_op_has_cases_or_a_test_that_runs_it():
    credited = {op for credit in CREDITS.values() for op in credit.ops}
    assert not set(OPS) - differential.GENERATORS.keys() - credited, "add cases in op_cases/, or see op_credits.py"


@pytest.mark.parametrize("test", CREDITS)
def test_a_credited_test_exists(test):
    """When it runs, harness/coverage.py checks its ops."""
    file, function = test.split("::")
    assert function.startswith("test_") and hasattr(importlib.import_module(file.removesuffix(".py")), function)


@pytest.mark.parametrize("name", [name for name in OPS if name in differential.GENERATORS])
def test_results_are_tensorflows(name, oracle, worker):
    op, problems, successes = differential.Op(name), [], 0
    with np.errstate(all="ignore"), concurrent.futures.ThreadPoolExecutor(1) as beside:
        cases = (case for generator in differential.GENERATORS[name] for case in generator(op))
        for number, case in enumerate(cases):
            if successes and number >= ALWAYS_RUN and number % STRIDE:
                continue
            # Each task works while Python talks to the other.
            asked = None if case.refused_with else beside.submit(oracle.outcome, op, case)
            actual = differential.outcome(worker, op, case)
            expected = case.refused_with or asked.result()
            successes += not isinstance(expected, str)
            if problem := differential.disagreement(expected, actual, case.tolerance):
                problems.append(f"{case}: {problem}")
    if problems:
        pytest.fail(f"{name}: {len(problems)} cases differ:\n" + "\n".join(problems[:6]), pytrace=False)
    assert successes, "every case fails on stock too"
