"""The variable that stands for a table among a layer's weights.

Keras and the strategy make it as they make any variable, so that it passes their checks. It then gets a subclass of
its own class, whose reads and writes go to the table or raise. Its own value means nothing.
"""

import functools
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record

from paramd._embedding import EmbeddingTable
from paramd._keys import Floats, Ints
from paramd.tensorflow._keras import weights
from paramd.tensorflow._keras.errors import Unsupported
from paramd.tensorflow._state import TableState

# The first number in the dense_shape of a table's gradient. No other gradient has it.
UNKNOWN_ROW_COUNT = -1


class Link:
    """What ties one layer to one table."""

    variable: Any  # the stand-in, a tf.Variable, once the layer is built

    def __init__(self, table: EmbeddingTable) -> None:
        self.table = table
        self.state = TableState(table)
        # By the name of an optimizer's class, the rate at which the first of that class has started.
        self.base_rates: dict[str, float] = {}
        # While it is set, Keras itself is assigning the stand-in, and that is not meant for the table.
        self.ignores_writes = False

    def assign(self, value: Any) -> None:
        if self.ignores_writes:
            return
        if not tf.executing_eagerly() or np.shape(value) == (1, self.table.dim):
            self.refuse("an assignment in a graph, or of a value with its own shape")
        self.set_rows(*weights.checked(self.table, value))

    def set_rows(self, keys: Ints, rows: Floats) -> None:
        self.state.on_chief(lambda: weights.assign(self.table, keys, rows))

    def refuse(self, what: str) -> NoReturn:
        raise Unsupported(
            f"this variable only stands for the rows of the table {self.table.name!r}, and does not support {what}. "
            "Read rows by calling the layer, update them with a Keras optimizer, and set them with set_weights(). "
            "For an L2 penalty, the table's rules have weight_decay."
        )


class _StandIn:
    """Goes in front of the class of a tf.Variable."""

    _paramd_link: Link

    def read_own_value(self) -> tf.Tensor:
        """A read that tapes and graphs see as they see any variable's."""
        return super().read_value()  # type: ignore[misc]

    def read_value(self) -> tf.Tensor:
        link = self._paramd_link
        if not tf.executing_eagerly() or record.could_possibly_record():
            link.refuse("being read in a graph or under a tape, as for a penalty, an average or a tied output layer")
        rows = weights.as_array(link.table)
        if rows.shape[1] != link.table.dim:
            link.refuse("being read as a matrix, since the keys are too far apart; the table has export()")
        return tf.constant(rows)

    def value(self) -> tf.Tensor:
        return self.read_value()

    def _dense_var_to_tensor(self, dtype: Any = None, name: str | None = None, as_ref: bool = False) -> tf.Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype, name=name)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        return self._dense_var_to_tensor(dtype, name)

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather(self.read_value(), indices, name=name)

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(self.read_value(), indices, name=name)

    def numpy(self) -> Any:
        return weights.as_array(self._paramd_link.table)

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        self._paramd_link.assign(value)
        return self

    def _refuse_update(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._paramd_link.refuse("updates by hand")

    assign_add = assign_sub = _refuse_update
    scatter_add = scatter_sub = scatter_mul = scatter_div = scatter_min = scatter_max = _refuse_update
    scatter_update = batch_scatter_update = scatter_nd_add = scatter_nd_sub = scatter_nd_update = _refuse_update

    def __repr__(self) -> str:
        return f"<the stand-in for the rows of the paramd table {self._paramd_link.table.name!r}>"

    __str__ = __repr__


class _Keras3StandIn:
    """Goes in front of Keras 3's Variable, which wraps a tf.Variable and may make that later."""

    _paramd_link: Link

    def _initialize(self, value: Any) -> None:
        super()._initialize(value)  # type: ignore[misc]
        adopt(self._value, self._paramd_link)  # type: ignore[attr-defined]

    def _restore_from_tensors(self, restored_tensors: Any) -> None:
        """A checkpoint has the rows elsewhere."""

    assign = _StandIn.assign
    assign_add = assign_sub = _StandIn._refuse_update
    __repr__ = __str__ = _StandIn.__repr__


@functools.cache
def _subclass(front: type, original: type) -> type:
    return type(original.__name__, (front, original), {"__module__": __name__})


def adopt(variable: Any, link: Link) -> None:
    """Makes a stand-in of what a layer's add_weight has returned."""
    variable._paramd_link = link
    if isinstance(variable, tf.Variable):
        variable.__class__ = _subclass(_StandIn, variable.__class__)
        link.variable = variable
    else:
        variable.__class__ = _subclass(_Keras3StandIn, variable.__class__)
        if variable._value is not None:
            adopt(variable._value, link)


def link_of(variable: Any) -> Link | None:
    return variable._paramd_link if isinstance(variable, _StandIn | _Keras3StandIn) else None


def is_table_gradient(gradient: Any) -> bool:
    """It may miss one that has crossed from another graph."""
    if not isinstance(gradient, tf.IndexedSlices) or gradient.dense_shape is None:
        return False
    shape = tf.get_static_value(gradient.dense_shape)
    return shape is not None and len(shape) == 2 and bool(shape[0] == UNKNOWN_ROW_COUNT)


def refuse_dense_gradient(table_name: str | None = None) -> NoReturn:
    table = "a paramd table" if table_name is None else f"the table {table_name!r}"
    raise Unsupported(
        f"the gradient of {table} is a tf.IndexedSlices that cannot be made dense. Arithmetic on it does that: to "
        "scale it, make a tf.IndexedSlices of new values, and to add several, use paramd.tensorflow.add_gradients. "
        "So does a use of the layer's variable other than by calling the layer, and a tape around a tf.while_loop "
        "that calls it: look the rows up before the loop."
    )


def _refuse_conversion(gradient: tf.IndexedSlices, *args: Any, **kwargs: Any) -> Any:
    if is_table_gradient(gradient):
        refuse_dense_gradient()
    return NotImplemented


# It comes before TensorFlow's own conversion, whose error would not name the cause.
tf.register_tensor_conversion_function(tf.IndexedSlices, _refuse_conversion, priority=0)
