"""A copy of a table in ordinary variables, which reads as the table did, with nothing but TensorFlow's own ops."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from paramd._embedding import EmbeddingTable
from paramd._settings import spec_of
from paramd.tensorflow._plain_hash import shift_right, u64, xor_shift

_TOP_LEVEL = 255


def _mix(bits: tf.Tensor) -> tf.Tensor:
    """As pd_mix, on uint64."""
    bits = xor_shift(bits + u64(0x9E3779B97F4A7C15), 30) * u64(0xBF58476D1CE4E5B9)
    return xor_shift(xor_shift(bits, 27) * u64(0x94D049BB133111EB), 31)


def _as_stored(values: tf.Tensor, dtype: str) -> tf.Tensor:
    """Rounds rows as server/store/embedding/row_format.c does."""
    if dtype != "int8":
        return tf.cast(tf.cast(values, dtype), tf.float32)
    lowest = tf.reduce_min(values, 1, keepdims=True)
    above_lowest = tf.cast(values, tf.float64) - tf.cast(lowest, tf.float64)
    spread = tf.reduce_max(above_lowest, 1, keepdims=True)
    levels = tf.floor(above_lowest * tf.math.divide_no_nan(np.float64(_TOP_LEVEL), spread) + 0.5)
    return lowest + tf.cast(spread / _TOP_LEVEL, tf.float32) * tf.cast(levels, tf.float32)


class PlainTable:
    """Its `variables` are the keys, which are sorted, and their rows."""

    def __init__(self, table: EmbeddingTable) -> None:
        self._dim, self._dtype = table.dim, table.settings.dtype
        row_dtype = tf.as_dtype("float32" if self._dtype == "int8" else self._dtype).as_numpy_dtype
        pages = [(np.empty(0, np.int64), np.empty((0, table.dim), row_dtype))]
        pages += [(page.keys, page.values.astype(row_dtype, copy=False)) for page in table.pages()]
        keys, rows = (np.concatenate(parts) for parts in zip(*pages))
        del pages
        order = np.argsort(keys)
        with tf.init_scope(), tf.device("/device:CPU:0"):
            self.variables = [tf.Variable(array[order], trainable=False) for array in (keys, rows)]
        self._is_empty = not keys.size
        self._spec = spec_of(table.name, table.settings)  # Reading the rows has brought the settings up to date.

    def lookup(self, keys: Any) -> tf.Tensor:
        keys = tf.convert_to_tensor(keys, tf.int64)
        rows = self._rows_of(tf.reshape(keys, [-1]))
        rows = tf.reshape(rows, tf.concat([tf.shape(keys), [self._dim]], 0))
        rows.set_shape(keys.shape.concatenate([self._dim]))
        return rows

    def _rows_of(self, keys: tf.Tensor) -> tf.Tensor:
        if self._is_empty:
            return self._rows_of_unknown(keys)
        # A variable that is gathered from is copied whenever it is read whole, so the keys are read just once.
        known_keys, known_rows = self.variables[0].read_value(), self.variables[1]
        places = tf.minimum(tf.searchsorted(known_keys, keys), known_rows.shape[0] - 1)
        rows = tf.cast(tf.gather(known_rows, places), tf.float32)
        # Initial values cost far more than a lookup, so only the keys that need them get them.
        unknown = tf.where(tf.not_equal(tf.gather(known_keys, places), keys))
        return tf.tensor_scatter_nd_update(rows, unknown, self._rows_of_unknown(tf.gather_nd(keys, unknown)))

    def _rows_of_unknown(self, keys: tf.Tensor) -> tf.Tensor:
        """As pd_embedding_initial_values in server/store/embedding/config.c."""
        spec = self._spec
        if spec.admit_after > 1:
            return tf.zeros([tf.size(keys), self._dim])
        streams = _mix(tf.bitwise.bitwise_xor(_mix(u64(spec.seed % 2**64)), tf.bitcast(keys, tf.uint64)))
        even_columns = np.arange(0, self._dim, 2)
        bits = _mix(streams[:, None] + u64(even_columns))
        u, v = (
            tf.cast(fraction, tf.float32) * 2.0**-24
            for fraction in (shift_right(bits, 40), tf.bitwise.bitwise_and(bits, u64(2**24 - 1)))
        )
        if spec.initializer == b"normal":
            # In float64 these round as the C library's float functions nearly always do.
            radius = tf.sqrt(-2 * tf.cast(tf.math.log(tf.cast(1 - u, tf.float64)), tf.float32))
            angle = tf.cast(2 * math.pi * v, tf.float64)
            pair = [radius * tf.cast(function(angle), tf.float32) for function in (tf.cos, tf.sin)]
        else:
            pair = [2 * u - 1, 2 * v - 1]
        values = tf.reshape(tf.stack(pair, 2), [-1, 2 * len(even_columns)])[:, : self._dim]
        return _as_stored(spec.init_mean + spec.init_scale * values, self._dtype)
