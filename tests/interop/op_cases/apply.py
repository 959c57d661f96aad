import numpy as np
import tensorflow as tf

from harness.differential import Case, Var, cases, declarations

SCALARS = {
    "lr": 0.25, "alpha": 0.5, "rho": 0.75, "momentum": 0.5, "epsilon": 0.125, "l1": 0.25, "l2": 0.5,
    "lr_power": -0.5, "beta": 0.75, "beta1": 0.75, "beta2": 0.875, "beta1_power": 0.5, "beta2_power": 0.625,
    "sign_decay": 0.5, "logbase": 1.5, "l2_shrinkage": 0.125,
}  # fmt: skip
OPTIMIZER_OPS = [name for name in declarations() if "Apply" in name and "Accumulator" not in name]


def inputs_for(op, dtype, shape, rows=(4, 0, 4, 2), index_type=np.int64):
    """By argument name. Slots are positive, and the mean gradient small, so that square roots are real."""
    sparse = "Sparse" in op.name
    inputs = {}
    for arg in op.definition.input_arg:
        if arg.is_ref or arg.type == tf.resource.as_datatype_enum:
            low, high = {"var": (-2, 2), "mg": (0, 0.25)}.get(arg.name, (1, 2))
            inputs[arg.name] = Var(op.values(dtype, shape, low, high))
        elif arg.name in ("grad", "delta"):
            inputs[arg.name] = op.values(dtype, (len(rows), *shape[1:]) if sparse else shape, -1, 1)
        elif arg.name == "indices":
            inputs[arg.name] = np.array(rows, index_type)
        else:
            inputs[arg.name] = (
                np.int64(3) if arg.name == "global_step" else np.array(SCALARS[arg.name], dtype.as_numpy_dtype)
            )
    return inputs


def call(op, inputs, changes=None, **attrs):
    # Stock rounds each intermediate 16-bit value, and its float32 uses an approximate inverse square root.
    return Case(*(inputs | (changes or {})).values(), tolerance=4, **attrs)


@cases(*OPTIMIZER_OPS)
def updates(op):
    for dtype in op.types():
        yield call(op, inputs_for(op, dtype, (5, 11)))
    for shape in [(5,), (5, 1), (5, 2, 1, 3), (6, 4099)] + [(), (0, 3)] * ("Sparse" not in op.name):
        yield call(op, inputs_for(op, tf.float32, shape, index_type=np.int32))
    yield call(op, inputs_for(op, tf.float32, (5, 3), rows=()))
    for attr in op.definition.attr:
        if attr.type == "bool":
            yield call(op, inputs_for(op, tf.float32, (5, 9)), **{attr.name: not attr.default_value.b})
    inputs = inputs_for(op, tf.float32, (5, 9))
    for name, value in (("l1", 0), ("l1", 3), ("lr_power", -0.3), ("lr_power", 0)):
        if name in inputs:
            yield call(op, inputs, {name: np.float32(value)})


@cases(*OPTIMIZER_OPS)
def refusals(op):
    inputs = inputs_for(op, tf.float32, (5, 3))
    gradient, rate = ("grad" if "grad" in inputs else "delta"), ("lr" if "lr" in inputs else "alpha")
    yield call(op, inputs, {gradient: np.ones((len(inputs[gradient]), 2), np.float32)})
    yield call(op, inputs, {rate: np.ones(2, np.float32)})
    yield call(op, inputs, {"var": Var(inputs["var"].value, initialized=False)})
    if "accum" in inputs:
        yield call(op, inputs, {"accum": Var(np.ones((5, 2), np.float32))})
    if "indices" in inputs:
        for rows in ([0, 1, 2, 5], [0, -1, 2, 3], [0, 1], [[0, 1], [2, 3]]):
            yield call(op, inputs, {"indices": np.int64(rows)})
    if "Ftrl" in op.name or "ProximalAdagrad" in op.name:
        for name, value in (("lr", 0), ("l1", -1), ("l2", -1), ("lr_power", 1)):
            if name in inputs:
                yield call(op, inputs, {name: np.float32(value)})
