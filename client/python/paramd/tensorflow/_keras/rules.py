"""How a Keras optimizer's options and rate bear on a table.

A table has its own rule and rate. That rate is scaled by how far the optimizer's has moved from its base, which is the
rate that the optimizer was made with. So any schedule works, and so does a callback that assigns the rate.
"""

import dataclasses
import gc
import math
import warnings
import weakref
from typing import Any

import tensorflow as tf

from paramd._embedding import EmbeddingTable
from paramd._rules import FTRL, SGD, Adagrad, Adam, Optimizer
from paramd.tensorflow._keras.errors import Unsupported
from paramd.tensorflow._keras.stand_in import Link

# The table rules that can stand in for Keras's optimizers, by the name of the class.
_KINDS = {"SGD": "sgd", "Adagrad": "adagrad", "Adam": "adam", "Ftrl": "ftrl"}
# The options of those that no rule has, with the values at which they do nothing.
_LACKED_OPTIONS = {
    "momentum": 0,
    "amsgrad": 0,
    "adaptive_epsilon": 0,
    "learning_rate_power": -0.5,
    "l2_shrinkage_regularization_strength": 0,
    "beta": 0,
}
# Keras's Adagrad has epsilon under the root, and a table's has it outside. Divisors this close are the same.
_DIVISOR_TOLERANCE = 1e-4
# The steps at which a schedule is asked for its highest rate.
_PROBED_STEPS = (0, *(2**power for power in range(25)))

_first_rates: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def note_rate(optimizer: Any, rate: Any) -> None:
    """Called as an optimizer is made. A callback or a checkpoint may have changed its rate before its first step."""
    if isinstance(rate, tf.Variable) and tf.executing_eagerly():
        rate = float(rate)
    _first_rates.setdefault(optimizer, rate)


def _class_name(optimizer: Any) -> str:
    """Of the Keras class that it is, or derives from."""
    classes = type(optimizer).__mro__
    return next(kind.__name__ for kind in classes if kind.__module__.startswith(("keras.", "tf_keras.")))


def _number(value: Any) -> float:
    with tf.init_scope():
        return float(tf.keras.backend.get_value(value) if not tf.executing_eagerly() else tf.convert_to_tensor(value))


def _option(optimizer: Any, name: str, default: float = 0) -> float:
    """Legacy optimizers keep some under private names, and some in variables."""
    value = getattr(optimizer, name, getattr(optimizer, "_" + name, None))
    if value is None:
        return default
    return float(value) if isinstance(value, int | float) else _number(value() if callable(value) else value)


def _given_rate(optimizer: Any) -> Any:
    """A number, a variable, a schedule or a function. None if the optimizer has no rate."""
    if optimizer in _first_rates:
        return _first_rates[optimizer]
    return getattr(optimizer, "_learning_rate", getattr(optimizer, "_hyper", {}).get("learning_rate"))


def _is_schedule(rate: Any) -> bool:
    return any(kind.__name__ == "LearningRateSchedule" for kind in type(rate).__mro__)


def _first_rate(optimizer: Any) -> float | None:
    rate = _given_rate(optimizer)
    if rate is None or isinstance(rate, int | float):
        return rate
    with tf.init_scope():
        if not _is_schedule(rate):
            return _number(rate() if callable(rate) else rate)
        # A legacy optimizer gives its schedule the step as a float.
        dtype = tf.float32 if hasattr(optimizer, "_hyper") else optimizer.iterations.dtype
        rates = [_number(rate(tf.constant(step, dtype))) for step in _PROBED_STEPS]
    return max(filter(math.isfinite, rates), default=0)


def _are_close(one: float | None, other: float | None) -> bool:
    return one is not None and other is not None and math.isclose(one, other, rel_tol=1e-5)


def _rule_with_rate(optimizer: Any, rate: float | None) -> Optimizer:
    def option(name: str) -> float:
        return _option(optimizer, name)

    match _class_name(optimizer):
        case "SGD":
            return SGD(rate)
        case "Adagrad" if hasattr(optimizer, "_hyper"):  # The legacy one has epsilon outside the root.
            return Adagrad(rate, initial_accumulator=option("initial_accumulator_value"), epsilon=option("epsilon"))
        case "Adagrad":
            return Adagrad(rate, initial_accumulator=option("initial_accumulator_value") + option("epsilon"), epsilon=0)
        case "Adam":
            return Adam(rate, beta1=option("beta_1"), beta2=option("beta_2"), epsilon=option("epsilon"))
        case "Ftrl":
            l1, l2 = option("l1_regularization_strength"), option("l2_regularization_strength")
            return FTRL(rate, initial_accumulator=option("initial_accumulator_value"), l1=l1, l2=l2)
        case name:
            raise Unsupported(f"no table rule is like {name}; there are rules for {', '.join(_KINDS)}")


def _lacked_option(optimizer: Any) -> str | None:
    for name, neutral in _LACKED_OPTIONS.items():
        if (value := _option(optimizer, name, neutral)) != neutral:
            return f"{name}={value:g}"
    return None


def _check_is_like_a_rule(optimizer: Any) -> None:
    """Some optimizers do not do to an embedding what the rule of their name does."""
    if _class_name(optimizer) == "Ftrl" and not hasattr(optimizer, "_hyper"):
        raise Unsupported(
            "no table rule is like this Ftrl, whose first step sets all rows outside the batch to zero. Use "
            "tf_keras.optimizers.legacy.Ftrl, or train a table that has paramd.FTRL with an optimizer of another kind."
        )


def rule_like(optimizer: Any) -> Optimizer:
    """The table rule, with its rate, that does to a row what this Keras optimizer does."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    rule = _rule_with_rate(optimizer, _first_rate(optimizer))
    if lacked := _lacked_option(optimizer):
        raise Unsupported(f"no table rule is like {_class_name(optimizer)} with {lacked}")
    _check_is_like_a_rule(optimizer)
    return rule


def _divisor(rule: Adagrad, squares: float) -> float:
    return math.sqrt(rule.initial_accumulator + squares) + rule.epsilon


def _is_same_rule(own: Optimizer, wanted: Optimizer) -> bool:
    """All tolerances are relative, since a row's gradient in a large batch can be as small as an epsilon."""
    if isinstance(own, Adagrad) and isinstance(wanted, Adagrad):
        return all(
            math.isclose(_divisor(own, squares), _divisor(wanted, squares), rel_tol=_DIVISOR_TOLERANCE)
            for squares in (0, _divisor(wanted, 0) ** 2)
        )
    fields = {field.name for field in dataclasses.fields(wanted)} - {"learning_rate", "weight_decay"}
    return all(_are_close(getattr(own, name), getattr(wanted, name)) for name in fields)


def _check_options(optimizer: Any, link: Link, stand_in: Any) -> None:
    """An optimizer with the table's very rule and rate is taken to describe the rows too, so its options must hold."""
    name, own = link.table.name, link.table.settings.optimizer
    if lacked := _lacked_option(optimizer):
        raise Unsupported(
            f"the optimizer has {lacked}, which the rule of the table {name!r} does not have. Leave that option out, "
            "or give the layer's variables an optimizer of their own."
        )
    _check_is_like_a_rule(optimizer)
    if _option(optimizer, "weight_decay") and optimizer._use_weight_decay(stand_in):
        raise Unsupported(
            f"the optimizer's weight_decay would shrink every row of the table {name!r} in each step. Leave its "
            "variable out with exclude_from_weight_decay(). The table's rules have a weight_decay for rows in use."
        )
    wanted = _rule_with_rate(optimizer, link.table.learning_rate)
    if not _is_same_rule(own, wanted):
        raise Unsupported(
            f"the optimizer would train the rows as paramd.{wanted} does, but the table {name!r} has "
            f"paramd.{dataclasses.replace(own, learning_rate=wanted.learning_rate)}. Make the table with "
            "optimizer=paramd.tensorflow.rule_like(optimizer), or give the optimizer the table's options."
        )


@dataclasses.dataclass(frozen=True)
class Terms:
    """How one optimizer trains one table."""

    base: float | None  # None if the optimizer has no rate
    is_like_table: bool  # whether it has the table's very rule and rate

    def rate(self, link: Link, optimizer_rate: Any) -> Any:
        own = link.table.learning_rate
        if self.base is None or (own is not None and link.table._is_rate_set):
            if own is None:
                raise Unsupported(f"neither the optimizer nor the table {link.table.name!r} has a learning rate")
            return float(own)
        if own is None or self.base == 0 or _are_close(own, self.base):  # There is nothing to scale, or to scale by.
            return optimizer_rate
        return optimizer_rate * (own / self.base)


_terms: weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Link, Terms]] = weakref.WeakKeyDictionary()


def _has_tables_kind(optimizer: Any, link: Link) -> bool:
    return _KINDS.get(_class_name(optimizer)) == link.table.settings.optimizer.kind


def _is_new(optimizer: Any) -> bool:
    """Whether it has taken no step. In a session its variables may have no values yet, so there it is not asked."""
    with tf.init_scope():
        return tf.executing_eagerly() and _number(optimizer.iterations) == 0


def _base_rate(optimizer: Any, link: Link, has_tables_kind: bool) -> float | None:
    own = link.table.learning_rate
    if has_tables_kind and own is not None and callable(_given_rate(optimizer)):
        return own  # A schedule or a function has no one rate to compare, so the rows follow it as it is.
    first = _first_rate(optimizer)
    if first is None or _are_close(first, own):
        return first
    # A second optimizer of the same class with a tenth of the rate, as for fine-tuning, is one more schedule.
    return link.base_rates.get(_class_name(optimizer), first)


def note_compiled(optimizer: Any, link: Link) -> None:
    """A frozen layer never meets its model's optimizer, whose rate is still the base for that of the fine-tuning."""
    optimizer, own = getattr(optimizer, "inner_optimizer", optimizer), link.table.learning_rate
    if own is not None and _has_tables_kind(optimizer, link) and _are_close(_base_rate(optimizer, link, True), own):
        link.base_rates[_class_name(optimizer)] = own


def agree(optimizer: Any, link: Link, stand_in: Any) -> None:
    """Raises unless the optimizer can train the table. Afterwards `terms_of` says how it does."""
    table = link.table
    if table.read_only:
        raise Unsupported(f"the table {table.name!r} is read-only, so its layer must have trainable=False")
    for option in ("use_ema", "gradient_accumulation_steps"):
        if getattr(optimizer, option, None):
            raise Unsupported(
                f"the optimizer's {option} needs a copy of every row, which it cannot have of the table {table.name!r}"
            )
    known = _terms.setdefault(optimizer, weakref.WeakKeyDictionary())
    if link in known:
        return
    has_tables_kind = _has_tables_kind(optimizer, link)
    base = _base_rate(optimizer, link, has_tables_kind)
    starts_afresh = has_tables_kind and _is_new(optimizer)
    if starts_afresh and not callable(_given_rate(optimizer)):
        present_rate = _option(optimizer, "learning_rate")
        if _are_close(present_rate, table.learning_rate):  # The program may have assigned it the table's rate.
            base = present_rate
    is_like_table = has_tables_kind and (table.learning_rate is None or _are_close(base, table.learning_rate))
    if is_like_table:
        _check_options(optimizer, link, stand_in)
    if starts_afresh and table.state_size and table.stats().step:
        # The state stays, since it may be all that a restarted job has left, and other jobs may be using it.
        warnings.warn(
            f"this {_class_name(optimizer)} starts afresh, but the table {table.name!r} goes on with the state of its "
            "rule. To reset that too, call table.replace(table.contents()._replace(state=None, step=0)) before the "
            "step.",
            stacklevel=1,
        )
    if base is not None:
        link.base_rates[_class_name(optimizer)] = base
    known[link] = Terms(base, is_like_table)


def terms_of(optimizer: Any, link: Link) -> Terms:
    return _terms[optimizer][link]


def pin_rate(table: EmbeddingTable) -> None:
    """The graph that is being traced has the table's rate as a constant, so assigning another would do nothing."""
    if table._rate_guard is None:
        table._rate_guard = _RateGuard(table.name)
    assert isinstance(table._rate_guard, _RateGuard)
    table._rate_guard.graphs.add(tf.compat.v1.get_default_graph())


class _RateGuard:
    def __init__(self, table_name: str) -> None:
        self._table_name = table_name
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    def __call__(self) -> None:
        gc.collect()  # Graphs have cycles.
        if self.graphs:
            raise Unsupported(
                f"a tf.function has been traced with the learning rate of the table {self._table_name!r}, and would "
                "not see another. Change the optimizer's learning_rate, which the table follows."
            )
