"""The tables' part of an optimizer's step."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from paramd._embedding import EmbeddingTable
from paramd._rules import Adagrad
from paramd.tensorflow import _ops
from paramd.tensorflow._keras import rules
from paramd.tensorflow._keras.lookup import is_parameter_server
from paramd.tensorflow._keras.stand_in import UNKNOWN_ROW_COUNT, Link, link_of, refuse_dense_gradient

Pairs = list[tuple[Any, Any]]  # gradients and their variables


def add_gradients(*gradients: Any) -> Any:
    """The sum of gradients of one variable. Unlike `+`, it keeps IndexedSlices as they are, and passes over None."""
    given = [gradient for gradient in gradients if gradient is not None]
    if len(given) <= 1:
        return given[0] if given else None
    if not all(isinstance(gradient, tf.IndexedSlices) for gradient in given):
        return tf.add_n(given)
    values = tf.concat([gradient.values for gradient in given], 0)
    indices = tf.concat([tf.cast(gradient.indices, tf.int64) for gradient in given], 0)
    return tf.IndexedSlices(values, indices, given[0].dense_shape)


def _no_slices(dim: int) -> tf.IndexedSlices:
    return tf.IndexedSlices(tf.zeros([0, dim]), tf.zeros([0], tf.int64), tf.constant([UNKNOWN_ROW_COUNT, dim]))


def prepare(optimizer: Any, pairs: Iterable[tuple[Any, Any]]) -> Pairs:
    """Raises if the step cannot be taken. It comes before clipping, to which layers on one table are one variable."""
    prepared = list(pairs)
    first_places: dict[int, int] = {}  # by table id
    for place, (gradient, variable) in enumerate(prepared):
        link = link_of(variable)
        if link is None or gradient is None:
            continue
        rules.agree(optimizer, link, variable)
        if not isinstance(gradient, tf.IndexedSlices):
            known_value = tf.get_static_value(gradient)
            if known_value is None or np.any(known_value):  # Zeros are what some programs put in place of None.
                refuse_dense_gradient(link.table.name)
            prepared[place] = _no_slices(link.table.dim), variable
        first_place = first_places.setdefault(link.table.id, place)
        if first_place != place:
            first_gradient, first_variable = prepared[first_place]
            prepared[first_place] = add_gradients(first_gradient, prepared[place][0]), first_variable
            prepared[place] = _no_slices(link.table.dim), variable
    return prepared


@dataclasses.dataclass(frozen=True)
class _Step:
    table: EmbeddingTable
    keys: tf.Tensor
    gradients: tf.Tensor
    rate: Any


def _push(steps: Sequence[_Step]) -> Any:
    rates = tf.stack([step.rate for step in steps])
    tables, keys = [step.table for step in steps], [step.keys for step in steps]
    return _ops.push(tables, keys, [step.gradients for step in steps], rates)


def _as_in_keras_3(step: _Step) -> tuple[_Step, _Step]:
    """Where an id repeats, Keras 3's Adagrad adds up the squares of its gradients, and a table squares their sum.

    Two steps of a table give Keras's result. The second has the sum, shrunk so that its square is no more than Keras
    adds, and a rate that makes up for that. The first adds the rest of the squares, with a rate of zero.
    """
    keys, places, repeats = tf.unique_with_counts(step.keys)
    sums = tf.math.unsorted_segment_sum(step.gradients, places, tf.size(keys))
    squares = tf.math.unsorted_segment_sum(tf.square(step.gradients), places, tf.size(keys))
    shrinking = tf.sqrt(tf.cast(tf.maximum(tf.reduce_max(repeats), 1), tf.float32))
    shrunk = sums / shrinking
    rest = tf.sqrt(tf.maximum(squares - tf.square(shrunk), 0.0)) + 0 * sums  # The last term keeps a NaN.
    return _Step(step.table, keys, rest, 0.0), _Step(step.table, keys, shrunk, step.rate * shrinking)


def _take(steps: list[_Step], tables_with_own_squares: set[int]) -> Any:
    split = {
        place: _as_in_keras_3(step) for place, step in enumerate(steps) if step.table.id in tables_with_own_squares
    }
    if not split:
        return _push(steps)
    first_steps = [first for first, _ in split.values()]
    last_steps = [split[place][1] if place in split else step for place, step in enumerate(steps)]

    def push_first_steps() -> tf.Tensor:
        with _after(_push(first_steps)):
            return tf.constant(True)

    has_repeats = tf.reduce_any([tf.size(last_steps[place].keys) < tf.size(steps[place].keys) for place in split])
    # The last push refuses another table's gradient that is not finite, and then no table may have changed.
    are_finite = [tf.reduce_all(tf.math.is_finite(step.gradients)) for at, step in enumerate(steps) if at not in split]
    with _after(tf.cond(tf.reduce_all([has_repeats, *are_finite]), push_first_steps, lambda: tf.constant(False))):
        return _push(last_steps)


def _after(*operations: Any) -> Any:
    return contextlib.nullcontext() if tf.executing_eagerly() else tf.control_dependencies(operations)


def _take_on_chief(strategy: Any, steps: list[_Step], tables_with_own_squares: set[int]) -> Any:
    """Every worker has the gradients of all. The others wait until the chief has applied them."""
    if strategy.extended.should_checkpoint:
        done = [_take(steps, tables_with_own_squares)]
    else:  # They fail where the chief does, rather than wait for it.
        done = [tf.debugging.check_numerics(step.gradients, f"the gradient of {step.table.name!r}") for step in steps]
    with _after(*done):
        token = tf.identity(1.0)
    return strategy.reduce(tf.distribute.ReduceOp.SUM, token, axis=None)


def _mark_written(strategy: Any, links: list[Link]) -> list[Any]:
    """TensorFlow orders a function's calls, branches and loops by the variables that they read and write."""
    return [
        tf.raw_ops.AssignVariableOp(resource=copy.handle, value=tf.zeros(copy.shape))
        for link in links
        for copy in strategy.experimental_local_results(link.variable)
    ]


@contextlib.contextmanager
def tables_first(
    optimizer: Any, strategy: Any, pairs: Pairs, rate: Any, *, squares_each_gradient: bool = False
) -> Iterator[Pairs]:
    """Updates the tables, since that is what may be refused, and yields the pairs that are left for the optimizer.

    It is called in the cross-replica context, with gradients that have been summed over the replicas.
    """
    if rate is not None:
        rate = tf.cast(tf.convert_to_tensor(strategy.experimental_local_results(rate)[0]), tf.float32)
    links, steps, tables_with_own_squares = [], {}, set()
    for gradient, variable in pairs:
        if (link := link_of(variable)) is None:
            continue
        links.append(link)
        table, terms = link.table, rules.terms_of(optimizer, link)
        if table.id in steps:  # `prepare` has moved its gradient to the first.
            continue
        slices = strategy.experimental_local_results(gradient)[0]
        if not isinstance(slices, tf.IndexedSlices):
            refuse_dense_gradient(table.name)
        steps[table.id] = _Step(table, tf.cast(slices.indices, tf.int64), slices.values, terms.rate(link, rate))
        if squares_each_gradient and terms.is_like_table:
            rule = table.settings.optimizer
            if isinstance(rule, Adagrad) and not rule.weight_decay:
                tables_with_own_squares.add(table.id)
        if not tf.executing_eagerly():
            rules.pin_rate(table)

    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        done = [_take_on_chief(strategy, list(steps.values()), tables_with_own_squares)]
    else:
        done = [_take(list(steps.values()), tables_with_own_squares)]
    others = [pair for pair in pairs if link_of(pair[1]) is None]
    if is_parameter_server(strategy) and tf.compat.v1.executing_eagerly_outside_functions():
        yield others  # Each edge to a ps is one more call, and the workers do not wait for each other anyway.
        return
    if not tf.executing_eagerly():
        with _after(*done):
            done = _mark_written(strategy, links)
    with _after(*done):
        yield others
