"""Keras 2 and Keras 3. A process may have both: `tf_keras` is Keras 2, and `keras` is either."""

import functools
import importlib
import sys
from typing import Any

import tensorflow as tf

from paramd.tensorflow._keras.errors import Unsupported

PACKAGES = ("keras", "tf_keras")


class Keras:
    """One of the packages, which has been imported."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.module: Any = importlib.import_module(package)
        self.is_3 = hasattr(self.module, "ops")
        if self.is_3:
            self._state = importlib.import_module("keras.src.backend.common.global_state")
            self._symbolic_type = self.module.KerasTensor
        else:
            self._state = importlib.import_module(f"{package}.src.engine.base_layer_utils")
            self._symbolic_type = importlib.import_module(f"{package}.src.engine.keras_tensor").KerasTensor

    def runs_on_tensorflow(self) -> bool:
        return bool(self.module.backend.backend() == "tensorflow")

    def is_symbolic(self, value: Any) -> bool:
        return isinstance(value, self._symbolic_type)

    def symbol(self, shape: Any, dtype: str, is_ragged: bool) -> Any:
        """A symbolic tensor of Keras 3, whose earlier releases have no ragged ones."""
        return self._symbolic_type(shape, dtype, ragged=True) if is_ragged else self._symbolic_type(shape, dtype)

    def is_in_layer(self) -> bool:
        """Whether this thread is inside a call of one of its layers."""
        if self.is_3:
            return self._state.get_global_attribute("current_call_ctx") is not None
        return bool(self._state.call_context().in_call)


@functools.cache
def named(package: str) -> Keras:
    return Keras(package)


def chosen(module: Any) -> Keras:
    """That of a module such as `tf.keras`. Without one, a program that has imported tf_keras means that."""
    if module is None and "tf_keras" in sys.modules:
        return named("tf_keras")
    keras = named((tf.keras if module is None else module).layers.Layer.__module__.partition(".")[0])
    if not keras.runs_on_tensorflow():
        raise Unsupported("these layers need Keras's backend to be TensorFlow; for PyTorch there is paramd.torch")
    return keras


def check_caller(own: Keras, inputs: Any) -> None:
    """A model of the other Keras would not see the layer's variables, and so would never train the table."""
    for package in PACKAGES:
        if package == own.package or package not in sys.modules or own.is_in_layer():
            continue
        other = named(package)
        if other.is_in_layer() or any(map(other.is_symbolic, tf.nest.flatten(inputs))):
            raise Unsupported(
                f"this layer belongs to the package {own.package}, but is called by a model of {package}. "
                f"Make it with keras={package}."
            )
