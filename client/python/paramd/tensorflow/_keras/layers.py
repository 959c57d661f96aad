"""The layers. Each object is of a class that derives from one of these and from the Layer of its Keras."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import tensorflow as tf
import wrapt

from paramd._embedding import EmbeddingTable
from paramd.tensorflow._keras import config as table_config
from paramd.tensorflow._keras import features, lookup, optimizers, rules, stand_in, versions, weights
from paramd.tensorflow._keras.errors import Unsupported
from paramd.tensorflow._keras.features import Feature, Options
from paramd.tensorflow._keras.stand_in import Link

if TYPE_CHECKING:
    _Layer = Any
else:
    _Layer = object

# The arguments of keras.layers.Embedding that act on all rows at once, and what to use in their place.
_REFUSED_ARGUMENTS = {
    "embeddings_initializer": "the table's initializer, or weights=",
    "embeddings_regularizer": "activity_regularizer, or the weight_decay of the table's rule",
    "embeddings_constraint": "a layer that acts on the results",
}
_ONLY_FEATURE = "ids"  # the name that an Embedding gives its one feature


class _Features:
    """A layer's tables and options by feature. Keras would wrap and walk them if they were the layer's attributes."""

    def __init__(self, tables: Mapping[str, EmbeddingTable], combiner: Any, mask_zero: Any) -> None:
        if not isinstance(tables, Mapping) or not tables:
            raise ValueError(f"a collection needs a dict of tables by feature name, not {tables!r}")
        for option in (combiner, mask_zero):
            if isinstance(option, Mapping) and (unknown := option.keys() - tables.keys()):
                raise ValueError(f"there are options for {sorted(unknown)}, which are not among the features")
        self.links: dict[str, Link] = {}
        self.options: dict[str, Options] = {}
        # Each table once, by the first of its features. Checkpoints and files name it so.
        self.distinct_links: dict[str, Link] = {}

        links_by_id: dict[int, Link] = {}
        for name in sorted(tables):
            table = tables[name]
            if not isinstance(table, EmbeddingTable):
                raise TypeError(f"the layer needs a paramd.EmbeddingTable, not {table!r}")
            if table.id not in links_by_id:
                self.distinct_links[name] = links_by_id[table.id] = Link(table)
            self.links[name] = links_by_id[table.id]
            own_combiner = combiner.get(name) if isinstance(combiner, Mapping) else combiner
            if own_combiner not in features.COMBINERS:
                raise ValueError(f"the combiner must be one of {features.COMBINERS}, not {own_combiner!r}")
            own_mask_zero = mask_zero.get(name) if isinstance(mask_zero, Mapping) else mask_zero
            self.options[name] = Options(own_combiner, bool(own_mask_zero))

    def check_names(self, given: Any, what: str) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"a collection takes a dict of {what} by feature name, not {type(given).__name__}")
        if unknown := given.keys() - self.links.keys():
            raise ValueError(f"there are {what} for {sorted(unknown)}, but the features are {list(self.links)}")


@functools.cache
def _class_for(layer_class: type, keras: versions.Keras) -> type:
    members = {"_keras": keras, "__module__": layer_class.__module__, "__doc__": layer_class.__doc__}
    return type(layer_class.__name__, (layer_class, keras.module.layers.Layer), members)


@functools.cache
def _symbolic_mask(keras: versions.Keras) -> Callable[[Any], Any]:
    """Keras 3's own comparison takes neither strings nor sparse tensors."""

    def compute_output_spec(_: Any, ids: Any) -> Any:
        return keras.symbol(ids.shape, "bool", getattr(ids, "ragged", False))

    members = {"call": lambda _, ids: features.is_present(ids), "compute_output_spec": compute_output_spec}
    operation_class = type("IsPresent", (keras.module.Operation,), members)
    keras.module.saving.register_keras_serializable("paramd")(operation_class)
    return lambda ids: operation_class()(ids)


class _TableLayer(_Layer):
    """What the two layers share. Its methods take dicts by feature."""

    _keras: versions.Keras
    built: bool

    def __new__(cls, *args: Any, keras: Any = None, **kwargs: Any) -> Self:
        full_class: Any = cls
        if not hasattr(cls, "_keras"):
            full_class = _class_for(full_class, versions.chosen(keras))
        layer: Self = super(_TableLayer, full_class).__new__(full_class, *args, **kwargs)
        return layer

    def __init__(self, own_features: _Features, keras: Any, **kwargs: Any) -> None:
        if keras is not None and versions.chosen(keras) is not self._keras:
            raise TypeError("keras= picks the layer's class, so it must be given where the layer is made")
        for name, advice in _REFUSED_ARGUMENTS.items():
            if kwargs.pop(name, None) is not None:
                raise Unsupported(f"a layer on a table has no {name}; use {advice}")
        links = own_features.distinct_links
        kwargs.setdefault("trainable", not all(link.table.read_only for link in links.values()))
        super().__init__(**kwargs | {"autocast": False})
        self._features = own_features
        self.supports_masking = any(options.mask_zero for options in own_features.options.values())
        self.supports_jit = False
        for name, link in links.items():
            table_config.note_use(link)
            self._track_trackable(link.state, self._name_of_rows(name))

    def _name_of_rows(self, feature: str) -> str:
        """In a checkpoint. The stand-in's name begins with it."""
        raise NotImplementedError

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        no_cast = {"autocast" if self._keras.is_3 else "experimental_autocast": False}
        for feature, link in self._features.distinct_links.items():
            name = f"{self._name_of_rows(feature)}_stand_in"
            shape, is_trainable = (1, link.table.dim), not link.table.read_only
            with tf.init_scope():  # Otherwise a tf.function would assign the first value later.
                variable = self.add_weight(
                    name=name, shape=shape, dtype="float32", initializer="zeros", trainable=is_trainable, **no_cast
                )
            stand_in.adopt(variable, link)
            setattr(self, name, variable)
        self.built = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        versions.check_caller(self._keras, args)
        return super().__call__(*args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def _embed(self, ids: Mapping[str, Any], id_weights: Mapping[str, Any], training: Any) -> dict[str, Any]:
        own = self._features
        given = {name: Feature(ids[name], id_weights.get(name), own.options[name]) for name in ids}
        links, keys = [own.links[name] for name in given], [feature.keys for feature in given.values()]
        rows = lookup.lookup(links, keys, training, self.trainable) if given else []
        return {name: given[name].result(own_rows, self.compute_dtype) for name, own_rows in zip(given, rows)}

    def _mask(self, name: str, ids: Any) -> Any:
        options = self._features.options[name]
        if not options.mask_zero or options.combiner is not None:
            return None
        if self._keras.is_3 and self._keras.is_symbolic(ids):
            return _symbolic_mask(self._keras)(ids)
        return features.is_present(ids)

    def _output_shape(self, name: str, ids_shape: Any) -> Any:
        outer_shape = tuple(ids_shape)[: -1 if self._features.options[name].combiner else None]
        shape = (*outer_shape, self._features.links[name].table.dim)
        return shape if self._keras.is_3 else tf.TensorShape(shape)

    def _output_spec(self, name: str, ids: Any) -> Any:
        """Only Keras 3 asks for it."""
        shape = self._output_shape(name, ids.shape)
        return self._keras.symbol(shape, self.compute_dtype, getattr(ids, "ragged", False) and len(shape) > 2)

    # ---- Saving and copying ----

    def _saved_links(self) -> dict[str, Link]:
        """By the prefix of their entries in a file."""
        links = enumerate(self._features.distinct_links.values())
        return {f"table{place}_": link for place, link in links if not link.table.read_only}

    def save_own_variables(self, store: Any) -> None:
        for prefix, link in self._saved_links().items():
            weights.save(link.table, store, prefix)

    def load_own_variables(self, store: Any) -> None:
        links = self._saved_links()
        for link in links.values():
            table_config.note_weights(link)
        if list(store.keys()) == ["0"] and len(links) == 1:  # The file is from a local embedding.
            (link,) = links.values()
            link.set_rows(*weights.checked(link.table, store["0"]))
            return
        saved = {link: weights.read(link.table, store, prefix) for prefix, link in links.items()}
        for link, contents in saved.items():
            link.state.on_chief(functools.partial(link.table.replace, contents))

    def _take_base_rates(self, described: Mapping[str, Any]) -> Self:
        for name, link in self._features.distinct_links.items():
            link.base_rates.update(described[name]["base_rates"])
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin: Self = type(self).from_config(self.get_config())
        if self.built:
            twin.build(None)
        for link, twin_link in zip(self._saved_links().values(), twin._saved_links().values()):
            twin_link.table.replace(link.table.content_pages())
        return twin


class Embedding(_TableLayer):
    """As keras.layers.Embedding, on a table. Ids are integers of up to 64 bits or strings: dense, ragged or sparse.

    A `combiner` of "sum", "mean" or "sqrtn" pools the last axis of the ids, and lets a call give them `weights`. With
    `mask_zero`, the id 0 or "" is padding: it is masked, or left out by the combiner. `weights=[matrix]` sets the rows.

    The layer is one of tf_keras if the program has imported that, and otherwise of tf.keras. `keras` is the module to
    use instead.
    """

    def __init__(
        self,
        table: EmbeddingTable,
        *,
        combiner: str | None = None,
        mask_zero: bool = False,
        input_length: int | None = None,
        keras: Any = None,
        **kwargs: Any,
    ) -> None:
        matrix = kwargs.pop("weights", None)
        if input_length is not None and not self._keras.is_3:
            kwargs.setdefault("input_shape", (input_length,))
        super().__init__(_Features({_ONLY_FEATURE: table}, combiner, mask_zero), keras, **kwargs)
        if self._keras.is_3:  # A local embedding's checkpoint has its rows under this name there.
            self._track_trackable(self._features.links[_ONLY_FEATURE].state, "_embeddings")
        self.table, self.output_dim, self.combiner, self.mask_zero = table, table.dim, combiner, bool(mask_zero)
        if matrix is not None:
            is_listed = isinstance(matrix, list) and len(matrix) == 1
            self._features.links[_ONLY_FEATURE].set_rows(*weights.checked(table, matrix[0] if is_listed else matrix))

    @property
    def embeddings(self) -> Any:
        """The variable that stands for the rows."""
        return self.embeddings_stand_in

    def _name_of_rows(self, feature: str) -> str:
        return "embeddings"  # as in a local embedding, whose checkpoints then load

    def call(self, inputs: Any, weights: Any = None, training: Any = None) -> Any:
        return self._embed({_ONLY_FEATURE: inputs}, {_ONLY_FEATURE: weights}, training)[_ONLY_FEATURE]

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return self._mask(_ONLY_FEATURE, inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self._output_shape(_ONLY_FEATURE, input_shape)

    def compute_output_spec(self, inputs: Any, weights: Any = None, training: Any = None) -> Any:
        return self._output_spec(_ONLY_FEATURE, inputs)

    def get_config(self) -> dict[str, Any]:
        table = table_config.describe(self._features.links[_ONLY_FEATURE])
        return {**super().get_config(), "table": table, "combiner": self.combiner, "mask_zero": self.mask_zero}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer = cls(**{**config, "table": table_config.table_of(config["table"])})
        return layer._take_base_rates({_ONLY_FEATURE: config["table"]})


class EmbeddingCollection(_TableLayer):
    """An Embedding for each feature, with one call to each daemon for all of them. Features may share a table.

    It takes a dict of ids by feature, and perhaps one of `weights`, and gives a dict with the features that it got.
    `combiner` and `mask_zero` may be dicts by feature.
    """

    def __init__(
        self,
        tables: Mapping[str, EmbeddingTable],
        *,
        combiner: str | Mapping[str, str | None] | None = None,
        mask_zero: bool | Mapping[str, bool] = False,
        keras: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(_Features(tables, combiner, mask_zero), keras, **kwargs)

    @property
    def tables(self) -> dict[str, EmbeddingTable]:
        return {name: link.table for name, link in self._features.links.items()}

    def _name_of_rows(self, feature: str) -> str:
        """TensorFlow takes few characters in a name, and the number keeps apart the features that lose theirs."""
        place = list(self._features.distinct_links).index(feature)
        return f"embeddings_{place}_{re.sub(r'[^A-Za-z0-9_]', '_', feature)}"

    def call(self, inputs: Mapping[str, Any], weights: Any = None, training: Any = None) -> dict[str, Any]:
        self._features.check_names(inputs, "ids")
        if weights is not None:
            self._features.check_names(weights, "weights")
        results: dict[str, Any] = self._embed(inputs, {} if weights is None else weights, training)
        return results

    def compute_mask(self, inputs: Mapping[str, Any], mask: Any = None) -> dict[str, Any]:
        return {name: self._mask(name, ids) for name, ids in inputs.items()}

    def compute_output_shape(self, input_shape: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._output_shape(name, shape) for name, shape in input_shape.items()}

    def compute_output_spec(self, inputs: Mapping[str, Any], weights: Any = None, training: Any = None) -> Any:
        self._features.check_names(inputs, "ids")
        return {name: self._output_spec(name, ids) for name, ids in inputs.items()}

    def get_config(self) -> dict[str, Any]:
        own = self._features
        first_features = {link: name for name, link in own.distinct_links.items()}
        # Lists, since Keras gives some keys of a dict, such as "class_name", a meaning of its own.
        return {
            **super().get_config(),
            "tables": [[name, table_config.describe(link)] for name, link in own.distinct_links.items()],
            "features": [
                [name, first_features[link], own.options[name].combiner, own.options[name].mask_zero]
                for name, link in own.links.items()
            ],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        others = dict(config)
        described, listed = dict(others.pop("tables")), others.pop("features")
        opened = {name: table_config.table_of(table) for name, table in described.items()}
        layer = cls(
            {name: opened[first_feature] for name, first_feature, _, _ in listed},
            combiner={name: combiner for name, _, combiner, _ in listed},
            mask_zero={name: mask_zero for name, _, _, mask_zero in listed},
            **others,
        )
        return layer._take_base_rates(described)


# ---- Hooks ----


def _set_weights(set_weights: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    """Keras wants each value to have its variable's shape, which a table's rows do not have."""
    (given_values,) = *args, *kwargs.values()
    values = list(given_values)
    links = {place: link for place, item in enumerate(layer.weights) if (link := stand_in.link_of(item))}
    if not links or len(values) != len(layer.weights):
        set_weights(layer, values)
        return
    given = {link: weights.checked(link.table, values[place]) for place, link in links.items()}
    for place, link in links.items():
        values[place], link.ignores_writes = np.zeros((1, link.table.dim), np.float32), True
    try:
        set_weights(layer, values)
    finally:
        for link in given:
            link.ignores_writes = False
    for link, (keys, rows) in given.items():
        table_config.note_weights(link)
        link.set_rows(keys, rows)


def _compile(compile_model: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    result = compile_model(model, *args, **kwargs)
    for layer in model._flatten_layers():
        if isinstance(layer, _TableLayer) and model.optimizer is not None:
            for link in layer._features.distinct_links.values():
                for optimizer in tf.nest.flatten(model.optimizer):
                    rules.note_compiled(optimizer, link)
    return result


def _hook(module: Any) -> None:
    keras = versions.named(module.__name__)
    if not keras.runs_on_tensorflow():
        return
    if keras.is_3:
        optimizers.hook_keras_3()
        _symbolic_mask(keras)
    else:
        optimizers.hook_keras_2(keras.package)
    optimizers.wrap(module.layers.Layer, "set_weights", _set_weights)
    # Keras 3 compiles a loaded model only if its class has the very method of the base class.
    owner = next(base for base in module.Model.__mro__ if "compile" in vars(base))
    optimizers.wrap(owner, "compile", _compile)
    for layer_class in (Embedding, EmbeddingCollection):
        module.saving.register_keras_serializable("paramd")(_class_for(layer_class, keras))


def hook_keras() -> None:
    """Hooks each Keras as soon as it is imported, since an optimizer may be made before the first layer."""
    optimizers.hook_v1()
    for package in versions.PACKAGES:
        wrapt.register_post_import_hook(_hook, package)
