"""Hooks on Keras's optimizers, so that the step of any of them updates the tables whose stand-ins it is given.

Keras has no public hook that comes after clipping and the sum over replicas, so these wrap private methods of the base
classes. Each leaves a step that has no stand-in as it is.
"""

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from paramd.tensorflow._keras import rules, update
from paramd.tensorflow._keras.errors import Unsupported
from paramd.tensorflow._keras.lookup import is_parameter_server
from paramd.tensorflow._keras.stand_in import is_table_gradient, link_of
from paramd.tensorflow._keras.update import Pairs

Function = Callable[..., Any]


def wrap(owner: Any, name: str, hook: Function) -> None:
    """Replaces a function of a class or module by a hook, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _has_stand_in(pairs: Iterable[tuple[Any, Any]]) -> bool:
    return any(link_of(variable) is not None for _, variable in pairs)


def _decay_others(decay: Function, optimizer: Any, variables: Any) -> Any:
    return decay(optimizer, [variable for variable in variables if link_of(variable) is None])


# ---- Keras 2 ----


def _sum_over_replicas(sum_all: Function, strategy: Any, pairs: Pairs) -> Any:
    """Keras has each sum sent to its variable's device. A table's must stay on the worker, which pushes it."""
    if not is_parameter_server(strategy):
        return sum_all(strategy, pairs)
    others = [pair for pair in pairs if link_of(pair[1]) is None]
    other_sums = iter(sum_all(strategy, others) if others else [])

    def sum_here(gradient: Any) -> Any:
        return update.add_gradients(*strategy.experimental_local_results(gradient))

    return [next(other_sums) if link_of(variable) is None else sum_here(gradient) for gradient, variable in pairs]


def _build_rate(build_rate: Function, optimizer: Any, learning_rate: Any) -> Any:
    rules.note_rate(optimizer, learning_rate)
    return build_rate(optimizer, learning_rate)


def _apply_gradients(apply: Function, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
    return apply(optimizer, update.prepare(optimizer, grads_and_vars), *args, **kwargs)


def _merge_repeats_of_others(merge_repeats: Function, optimizer: Any, gradients: Any) -> Any:
    """A push sums the gradients of a repeated key by itself, in less time."""
    return [item if is_table_gradient(item) else merge_repeats(optimizer, [item])[0] for item in gradients]


def _update(update_all: Function, optimizer: Any, strategy: Any, pairs: Pairs, **kwargs: Any) -> Any:
    if not _has_stand_in(pairs):
        return update_all(optimizer, strategy, pairs, **kwargs)
    rate = optimizer.learning_rate if hasattr(optimizer, "_learning_rate") else None
    with update.tables_first(optimizer, strategy, pairs, rate) as others:
        return update_all(optimizer, strategy, others, **kwargs)


def _legacy_set_hyper(set_hyper: Function, optimizer: Any, name: str, value: Any) -> Any:
    if name == "learning_rate" and name not in optimizer._hyper:
        rules.note_rate(optimizer, value)
    return set_hyper(optimizer, name, value)


def _legacy_transform(transform: Function, optimizer: Any, pairs: Pairs) -> Any:
    return transform(optimizer, update.prepare(optimizer, pairs))


def _legacy_update(update_all: Function, optimizer: Any, strategy: Any, pairs: Pairs, *args: Any, **kwargs: Any) -> Any:
    pairs = list(pairs)
    if not _has_stand_in(pairs):
        return update_all(optimizer, strategy, pairs, *args, **kwargs)
    rate = optimizer._decayed_lr(tf.float32) if "learning_rate" in optimizer._hyper else None
    with update.tables_first(optimizer, strategy, pairs, rate) as others:
        return update_all(optimizer, strategy, others, *args, **kwargs)


def hook_keras_2(package: str) -> None:
    new = importlib.import_module(f"{package}.src.optimizers.optimizer")
    wrap(new._BaseOptimizer, "_build_learning_rate", _build_rate)
    wrap(new._BaseOptimizer, "apply_gradients", _apply_gradients)
    wrap(new._BaseOptimizer, "_deduplicate_sparse_grad", _merge_repeats_of_others)
    wrap(new.Optimizer, "_apply_weight_decay", _decay_others)
    wrap(new.Optimizer, "_distributed_apply_gradients_fn", _update)

    legacy = importlib.import_module(f"{package}.src.optimizers.legacy.optimizer_v2").OptimizerV2
    wrap(legacy, "_set_hyper", _legacy_set_hyper)
    wrap(legacy, "_transform_gradients", _legacy_transform)
    wrap(legacy, "_distributed_apply", _legacy_update)

    wrap(importlib.import_module(f"{package}.src.optimizers.utils"), "_all_reduce_sum_fn", _sum_over_replicas)


# ---- Keras 3 ----


def _keras_3_init(init: Function, optimizer: Any, learning_rate: Any, *args: Any, **kwargs: Any) -> None:
    init(optimizer, learning_rate, *args, **kwargs)
    rules.note_rate(optimizer, learning_rate)


def _keras_3_clip(optimizer: Any, pairs: Pairs) -> list[Any]:
    """Keras 3 makes IndexedSlices dense to clip by the global norm, but takes the norm of their values."""
    if not optimizer.global_clipnorm:
        return list(optimizer._clip_gradients([gradient for gradient, _ in pairs]))
    clipped = optimizer._clip_gradients([item.values if link_of(variable) else item for item, variable in pairs])
    return [
        tf.IndexedSlices(values, gradient.indices, gradient.dense_shape) if link_of(variable) else values
        for values, (gradient, variable) in zip(clipped, pairs)
    ]


def _keras_3_apply(apply: Function, optimizer: Any, grads: Any, trainable_variables: Any) -> None:
    pairs = list(zip(grads, trainable_variables))
    if not _has_stand_in(pairs):
        apply(optimizer, grads, trainable_variables)
        return
    gradients = _keras_3_clip(optimizer, update.prepare(optimizer, pairs))
    _decay_others(type(optimizer)._apply_weight_decay, optimizer, trainable_variables)
    optimizer._backend_update_step(gradients, trainable_variables, optimizer.learning_rate)


def _keras_3_update(update_all: Function, optimizer: Any, strategy: Any, pairs: Pairs, rate: Any) -> Any:
    if not _has_stand_in(pairs):
        return update_all(optimizer, strategy, pairs, rate)
    stays_sparse = not optimizer.global_clipnorm
    with update.tables_first(optimizer, strategy, pairs, rate, squares_each_gradient=stays_sparse) as others:
        return update_all(optimizer, strategy, others, rate)


def _keras_3_check_finite(check_finite: Function, optimizer: Any, grads: Any) -> Any:
    """Keras 3 would make IndexedSlices dense, with the same answer."""
    return check_finite(optimizer, [item.values if isinstance(item, tf.IndexedSlices) else item for item in grads])


def hook_keras_3() -> None:
    base = importlib.import_module("keras.src.optimizers.base_optimizer").BaseOptimizer
    wrap(base, "__init__", _keras_3_init)
    wrap(base, "_backend_apply_gradients", _keras_3_apply)
    for_tensorflow = importlib.import_module("keras.src.backend.tensorflow.optimizer").TFOptimizer
    wrap(for_tensorflow, "_distributed_tf_update_step", _keras_3_update)
    wrap(importlib.import_module("keras").optimizers.LossScaleOptimizer, "check_finite", _keras_3_check_finite)


# ---- TensorFlow 1 ----


def _refuse_v1(apply: Function, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
    pairs = list(grads_and_vars)
    for _, variable in pairs:
        if link := link_of(variable):
            raise Unsupported(
                f"the optimizers of tf.compat.v1.train cannot train the table {link.table.name!r}; use one of Keras"
            )
    return apply(optimizer, pairs, *args, **kwargs)


def hook_v1() -> None:
    wrap(tf.compat.v1.train.Optimizer, "apply_gradients", _refuse_v1)
