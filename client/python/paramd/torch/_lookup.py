"""Gets the rows of features, with one call to each daemon, and takes their gradients to the backward pass.

Eager code uses an autograd function, which costs far less than a registered op. _ops does the same work for compilers.
"""

from collections.abc import Sequence
from typing import Any

import torch

from paramd._keys import Floats
from paramd.torch import _backward, _optimizer_state, _prefetch, _recompute, _transfer, _watch
from paramd.torch._features import Feature, result_shape, to_requests
from paramd.torch._link import Link
from paramd.torch._requests import Part, Request
from paramd.torch._stand_in import link_of
from paramd.torch._uncompiled import uncompiled


def _by_training(features: Sequence[Feature], learns: Sequence[bool]) -> list[tuple[bool, list[int]]]:
    """The places of the features whose keys get a sighting, and of the others. A call is for one kind or the other."""
    flags = [feature.is_training and is_learning for feature, is_learning in zip(features, learns)]
    return [(flag, [index for index, own in enumerate(flags) if own == flag]) for flag in set(flags)]


def _pick(items: Sequence[Any], places: list[int]) -> Sequence[Any]:
    return items if len(places) == len(items) else [items[index] for index in places]


def fetch_rows(
    features: Sequence[Feature],
    links: Sequence[Link],
    requests: Sequence[Request],
    needs_gradient: Sequence[bool],
    is_grad_enabled: bool,
) -> list[Floats]:
    """A matrix for each feature."""
    regions, is_first_run = _recompute.enclosing_regions(), _backward.pass_id() < 0
    is_learning = is_first_run and (is_grad_enabled or (regions is not None and regions.is_reentrant))
    for link, is_needed in zip(links, needs_gradient):
        if link.watches:
            _watch.check_unwritten(link)
        if is_learning and is_needed:
            _backward.check_held(link)
            _optimizer_state.import_local_state(link)

    results: Any = regions and regions.replay(links, requests)
    if results is None:
        results = [None] * len(links)
        for is_training, places in _by_training(features, needs_gradient if is_learning else [False] * len(links)):
            pulled = _prefetch.take_or_pull(_pick(links, places), _pick(requests, places), is_training)
            for index, rows in zip(places, pulled):
                results[index] = rows
    if regions is not None:
        regions.record(links, requests, results)
    return results  # type: ignore[no-any-return]


def to_outputs(features: Sequence[Feature], links: Sequence[Link], results: Sequence[Floats]) -> list[torch.Tensor]:
    """They have the stand-in's type. They are on its device or, if that is the CPU, on the device of the ids."""
    arrays = [
        rows.reshape(*result_shape(feature), rows.shape[1]) if feature.pooling == "none" else rows
        for feature, rows in zip(features, results)
    ]
    devices = [link.device or (None if own.ids.is_cpu else own.ids.device) for own, link in zip(features, links)]
    tensors = _transfer.to_tensors(arrays, devices)
    return [tensor if link.dtype is torch.float32 else tensor.to(link.dtype) for tensor, link in zip(tensors, links)]


@uncompiled
def deliver(links: Sequence[Link], requests: Sequence[Request], gradients: Sequence[torch.Tensor | None]) -> None:
    parts = []
    for link, request, array in zip(links, requests, _transfer.to_arrays(gradients)):
        if array is not None:  # It is copied, since autograd or the program may reuse the tensor before the step.
            parts.append((link, Part(request, _transfer.copy_of_rows(array, link.table.dim))))
    _backward.deliver(parts)


class _Pulled(torch.autograd.Function):
    """Puts pulled rows into the autograd graph, as a function of their stand-ins."""

    @staticmethod
    def forward(ctx: Any, lookup: Any, *stand_ins: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.links, ctx.requests, outputs = lookup
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(rows for rows, needed in zip(outputs, ctx.needs_input_grad[1:]) if not needed))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        deliver(ctx.links, ctx.requests, gradients)
        return None, *(None if gradient is None else link.token for link, gradient in zip(ctx.links, gradients))


def _read(features: Sequence[Feature]) -> tuple[list[Link], list[Request], list[bool]]:
    stand_ins = [feature.stand_in for feature in features]
    with torch._C.DisableTorchFunctionSubclass():
        needs_gradient = [stand_in.requires_grad for stand_in in stand_ins]
    return list(map(link_of, stand_ins)), to_requests(features), needs_gradient


@uncompiled
def look_up_eagerly(features: Sequence[Feature]) -> Sequence[torch.Tensor]:
    links, requests, needs_gradient = _read(features)
    outputs = to_outputs(
        features, links, fetch_rows(features, links, requests, needs_gradient, torch.is_grad_enabled())
    )
    if not torch.is_grad_enabled() or not any(needs_gradient):
        return outputs
    stand_ins = [feature.stand_in for feature in features]
    return _Pulled.apply((links, requests, outputs), *stand_ins)  # type: ignore[no-untyped-call,no-any-return]


@uncompiled
def prefetch(features: Sequence[Feature]) -> None:
    if not features:
        return
    links, requests, needs_gradient = _read(features)
    for is_training, places in _by_training(features, [needs and torch.is_grad_enabled() for needs in needs_gradient]):
        _prefetch.begin(_pick(links, places), _pick(requests, places), is_training)
