"""One feature's ids as keys, and their rows as the layer's result."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from paramd.tensorflow import _ops

COMBINERS = (None, "sum", "mean", "sqrtn")

# Up to these, a float holds every integer.
_EXACT_LIMITS = {tf.bfloat16: 2**8, tf.float16: 2**11, tf.float32: 2**24, tf.float64: 2**53}


@dataclasses.dataclass(frozen=True)
class Options:
    combiner: str | None
    mask_zero: bool


def as_tensor(value: Any) -> Any:
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        return value
    return tf.convert_to_tensor(value)


def _values_of(tensor: Any) -> tf.Tensor:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, tf.SparseTensor) else tensor


def _keys_of(ids: tf.Tensor) -> tf.Tensor:
    if ids.dtype == tf.string:
        return _ops.string_keys(ids)
    if not ids.dtype.is_floating:
        return tf.cast(ids, tf.int64)
    # Keras casts ids to the type of the model's Input, which is float32 unless the program names another.
    limit = _EXACT_LIMITS[ids.dtype]
    message = (
        f"the ids have reached a paramd layer as {ids.dtype.name}, which rounds those from {limit} on. "
        'Begin the model with keras.Input(..., dtype="int64").'
    )
    check = tf.debugging.Assert(tf.reduce_all(tf.abs(ids) < float(limit)), [message])
    with tf.control_dependencies([check]):
        return tf.cast(ids, tf.int64)


def is_present(ids: Any) -> Any:
    """Where the ids are not padding, which is 0 or the empty string."""
    ids = as_tensor(ids)
    if isinstance(ids, tf.SparseTensor):
        ids = tf.sparse.to_dense(ids)
    return tf.not_equal(ids, "" if ids.dtype == tf.string else tf.zeros((), ids.dtype))


class Feature:
    """The ids of one call. `keys` are what to look up, and `result` takes their rows."""

    def __init__(self, ids: Any, weights: Any, options: Options) -> None:
        self._options = options
        self._ids = ids = as_tensor(ids)
        if options.combiner is None and weights is not None:
            raise ValueError("weights need a combiner")
        if options.combiner is not None and ids.shape.rank is not None and ids.shape.rank < 2:
            raise ValueError(f"a combiner needs ids with an axis for the batch and one to combine, not {ids.shape}")
        self._weights = None if weights is None else self._checked_weights(as_tensor(weights))

        self._places = None  # of each id among the keys, if those have no repeats
        if isinstance(ids, tf.SparseTensor):
            if options.combiner is None:  # As in Keras, a gap is the id 0.
                self._ids = ids = tf.sparse.to_dense(ids)
            # TensorFlow's sparse lookups sum the gradients of an id before anything clips them.
            values = _values_of(ids)
            self.keys, places = tf.unique(tf.reshape(_keys_of(values), [-1]))
            self._places = tf.reshape(places, tf.shape(values))
        else:
            self.keys = _keys_of(_values_of(ids))

    def _checked_weights(self, weights: Any) -> tf.Tensor:
        for kind in (tf.RaggedTensor, tf.SparseTensor):
            if isinstance(self._ids, kind) != isinstance(weights, kind):
                raise ValueError("the ids and their weights must both be dense, both ragged or both sparse")
        values, id_values = tf.cast(_values_of(weights), tf.float32), _values_of(self._ids)
        if not values.shape.is_compatible_with(id_values.shape):
            raise ValueError(f"ids of shape {id_values.shape} cannot have weights of shape {values.shape}")
        return values

    def result(self, rows: tf.Tensor, dtype: Any) -> Any:
        if self._places is not None:
            rows = tf.gather(rows, self._places)
        if self._options.combiner is not None:
            return tf.cast(self._combined(rows), dtype)
        rows = tf.cast(rows, dtype)
        return self._ids.with_flat_values(rows) if isinstance(self._ids, tf.RaggedTensor) else rows

    def _combined(self, rows: tf.Tensor) -> Any:
        weights, ids = self._weights, _values_of(self._ids)
        if self._options.mask_zero:
            present = tf.cast(is_present(ids), tf.float32)
            weights = present if weights is None else weights * present
        if weights is not None:
            rows = rows * weights[..., tf.newaxis]
        sums = self._sum_bags(rows)
        if self._options.combiner == "sum":
            return sums
        weights = (tf.ones(tf.shape(ids)) if weights is None else weights)[..., tf.newaxis]
        if self._options.combiner == "mean":
            sizes = _values_of(self._sum_bags(weights))
        else:
            squares = _values_of(self._sum_bags(tf.square(weights)))
            sizes = tf.sqrt(tf.where(squares > 0, squares, 1.0))  # The root has no gradient at 0.
        means = tf.math.divide_no_nan(_values_of(sums), sizes)
        return sums.with_flat_values(means) if isinstance(sums, tf.RaggedTensor) else means

    def _sum_bags(self, rows: tf.Tensor) -> Any:
        """Sums over the last axis of the ids. `rows` has a vector for each of their values."""
        ids = self._ids
        if isinstance(ids, tf.RaggedTensor):
            return tf.reduce_sum(ids.with_flat_values(rows), axis=ids.shape.rank - 1)
        if not isinstance(ids, tf.SparseTensor):
            return tf.reduce_sum(rows, axis=-2)
        outer_shape = ids.dense_shape[:-1]
        strides = tf.math.cumprod(outer_shape, exclusive=True, reverse=True)
        bags = tf.reduce_sum(ids.indices[:, :-1] * strides, axis=1)
        sums = tf.math.unsorted_segment_sum(rows, bags, tf.reduce_prod(outer_shape))
        sums = tf.reshape(sums, tf.concat([outer_shape, np.array([rows.shape[-1]], np.int64)], 0))
        sums.set_shape(ids.shape[:-1].concatenate(rows.shape[-1:]))
        return sums
