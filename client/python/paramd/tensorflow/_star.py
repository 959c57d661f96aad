"""The op StarRunGraph, which client/tensorflow/star_op.c defines."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from paramd._client import Subgraph, _short
from paramd._library import milliseconds, text
from paramd._values import as_array
from paramd.tensorflow._descriptions import describe_settings
from paramd.tensorflow._ops import library, run_op


def _as_feed(subgraph: Subgraph, name: str, value: Any) -> tf.Tensor:
    """What is not made of tensors takes its placeholder's type, as in Subgraph.run."""
    if not any(map(tf.is_tensor, tf.nest.flatten(value))):
        value = as_array(value, subgraph._feed_types.get(_short(name)), f"the feed {name}")
    return tf.convert_to_tensor(value)


def star_run_graph(
    subgraph: Subgraph,
    feeds: Mapping[str, Any] | None = None,
    fetches: Mapping[str, Any] | None = None,
    *,
    timeout: float | None = None,
    name: str | None = None,
) -> Any:
    """Runs a graph on its daemon, as one op of TensorFlow. Returns a dict of the fetches, or with none the operation.

    `feeds` has a value for each of the graph's feeds, and `fetches` a dtype or a tf.TensorSpec for each of its fetches.
    The op carries a graph from Client.register with it, and registers that again after a restart. One from Client.open
    is known by its handle alone. A run that may have been applied is never repeated, and fails as Unavailable.
    """
    if not isinstance(subgraph, Subgraph):
        raise TypeError(f"expected a paramd.Subgraph, from Client.register or Client.open, not {subgraph!r}")
    feeds, registration = feeds or {}, subgraph._registration
    specs = {
        fetch: kind if isinstance(kind, tf.TensorSpec) else tf.TensorSpec(None, kind)
        for fetch, kind in (fetches or {}).items()
    }
    outputs = run_op(
        library.star_run_graph,
        [_as_feed(subgraph, feed, value) for feed, value in feeds.items()],
        Tout=tuple(spec.dtype for spec in specs.values()),
        target=subgraph.client.target,
        handle=subgraph.handle,
        feed_names=tuple(map(text, feeds)),
        fetch_names=tuple(map(text, specs)),
        timeout_ms=milliseconds(timeout),
        client_settings=describe_settings(subgraph.client._settings),
        graph_def=registration.graph_def,
        graph_feeds=registration.feeds,
        graph_fetches=registration.fetches,
        graph_targets=registration.targets,
        clear_devices=int(registration.clear_devices),
        collective_key=registration.collective_key,
        name=name,
    )
    if not specs:
        return None if tf.executing_eagerly() else outputs
    return {
        fetch: output if spec.shape.rank is None else tf.ensure_shape(output, spec.shape)
        for (fetch, spec), output in zip(specs.items(), outputs)
    }
