"""Embedding modules for PyTorch whose rows, and their optimizer, are on paramd daemons.

They have no parameters. At the end of `backward()`, each table gets one push with all of its gradients, so a
table that is used twice takes one step, as a local one would. `backward()` returns when the pushes are applied.
"""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any, Literal

import numpy as np
import torch

from paramd._embedding import EmbeddingTable, Floats, Ints, Mode, as_keys

__all__ = ["Embedding", "EmbeddingBag", "accumulate"]

_MAX_PREFETCHED = 16  # for each module; beyond that the oldest, which nobody came for, is dropped


@dataclasses.dataclass(frozen=True, eq=False)
class _Request:
    """The arguments of a pull and of its push. It owns its arrays."""

    keys: Ints
    splits: Ints | None = None
    weights: Floats | None = None
    mode: Mode = "sum"

    def options(self) -> dict[str, Any]:
        return {"splits": self.splits, "weights": self.weights, "mode": self.mode}

    def matches(self, other: "_Request") -> bool:
        return all(map(np.array_equal, vars(self).values(), vars(other).values()))

    def bags(self) -> tuple[Ints, Floats]:
        """The sizes and weights of bags whose sums are the same rows."""
        sizes = np.ones(self.keys.size, np.int64) if self.splits is None else np.diff(self.splits)
        weights = np.ones(self.keys.size, np.float32) if self.weights is None else self.weights
        return sizes, (weights / np.repeat(sizes, sizes)).astype(np.float32) if self.mode == "mean" else weights


def _merge(parts: list[tuple[_Request, Floats]]) -> tuple[_Request, Floats]:
    if len(parts) == 1:
        return parts[0]
    keys = np.concatenate([request.keys.ravel() for request, _ in parts])
    gradients = np.concatenate([gradient.reshape(-1, gradient.shape[-1]) for _, gradient in parts])
    if all(request.splits is None for request, _ in parts):
        return _Request(keys), gradients
    sizes, weights = map(np.concatenate, zip(*(request.bags() for request, _ in parts)))
    return _Request(keys, np.append(0, np.cumsum(sizes)), weights), gradients


class _Outbox:
    """The gradients that wait for the end of a backward pass. Autograd has a thread for each device."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0  # of `accumulate`
        self._parts: dict[EmbeddingTable, list[tuple[_Request, Floats]]] = {}

    def add(self, table: EmbeddingTable, request: _Request, gradient: Floats) -> None:
        with self.lock:
            self._parts.setdefault(table, []).append((request, gradient.copy() if self.holders else gradient))

    def push(self) -> None:
        with self.lock:
            if self.holders:
                return
            waiting, self._parts = self._parts, {}
        merged = [(table, *_merge(parts)) for table, parts in waiting.items()]
        pushes = [table.push_async(request.keys, gradient, **request.options()) for table, request, gradient in merged]
        wait(pushes)
        for push in pushes:
            push.result()


_outbox = _Outbox()


@contextlib.contextmanager
def accumulate() -> Iterator[None]:
    """Holds back the gradients of the backward passes inside it, in all threads, and pushes their sum at its end."""
    with _outbox.lock:
        _outbox.holders += 1
    try:
        yield
    finally:
        with _outbox.lock:
            _outbox.holders -= 1
        _outbox.push()


class _Pulled(torch.autograd.Function):
    """Puts pulled rows into the autograd graph. `anchor` is there only because some input must need a gradient."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, table: EmbeddingTable, request: _Request, values: Floats
    ) -> torch.Tensor:
        ctx.table, ctx.request = table, request
        return torch.from_numpy(values)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, ...]:
        _outbox.add(ctx.table, ctx.request, gradients[0].detach().numpy())
        torch.autograd.Variable._execution_engine.queue_callback(_outbox.push)
        return None, None, None, None


def _own_keys(tensor: torch.Tensor) -> Ints:
    return as_keys(tensor.cpu().numpy()).copy()


class _TableModule(torch.nn.Module):
    def __init__(self, table: EmbeddingTable, padding_idx: int | None, freeze: bool) -> None:
        super().__init__()
        self.table, self.embedding_dim, self.padding_idx, self.freeze = table, table.dim, padding_idx, freeze
        self._prefetched: collections.deque[tuple[_Request, bool, Future[Floats]]] = collections.deque(
            maxlen=_MAX_PREFETCHED
        )

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prefetched": collections.deque(maxlen=_MAX_PREFETCHED)}

    def _is_learning(self) -> bool:
        return self.training and not self.freeze and torch.is_grad_enabled()

    def _prefetch(self, request: _Request) -> None:
        learning = self._is_learning()
        self._prefetched.append(
            (request, learning, self.table.pull_async(request.keys, training=learning, **request.options()))
        )

    def _pull(self, request: _Request) -> Floats:
        learning = self._is_learning()
        for index, (earlier, was_learning, future) in enumerate(self._prefetched):
            if was_learning == learning and earlier.matches(request):
                del self._prefetched[index]
                return future.result()
        return self.table.pull(request.keys, training=learning, **request.options())

    def _look_up(self, request: _Request, device: torch.device) -> torch.Tensor:
        anchor = torch.empty(0, device="cpu", requires_grad=not self.freeze)
        rows: torch.Tensor = _Pulled.apply(anchor, self.table, request, self._pull(request))  # type: ignore[no-untyped-call]
        return rows.to(device)


class Embedding(_TableModule):
    """As torch.nn.Embedding, with any 64-bit ids.

    `padding_idx` is an id that reads as zeros and is never stored. In `eval()` mode, under `no_grad()` or with
    `freeze`, lookups do not change the table.
    """

    def __init__(self, table: EmbeddingTable, *, padding_idx: int | None = None, freeze: bool = False) -> None:
        super().__init__(table, padding_idx, freeze)

    def _request(self, input: torch.Tensor) -> _Request:
        keys = _own_keys(input)
        return _Request(keys if self.padding_idx is None else keys[keys != self.padding_idx])

    def prefetch(self, input: torch.Tensor) -> None:
        """Starts the lookup of a later `forward` with equal input. It may miss the pushes that come in between."""
        self._prefetch(self._request(input))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = self._look_up(self._request(input), input.device)
        if self.padding_idx is None:
            return rows
        is_real = (input.long() != self.padding_idx).unsqueeze(-1)
        return rows.new_zeros(*input.shape, self.embedding_dim).masked_scatter(is_real, rows)


class EmbeddingBag(_TableModule):
    """As torch.nn.EmbeddingBag, with any 64-bit ids. The daemons pool the rows, so only the bags travel.

    Mode "max", and weights that need a gradient, take the rows themselves, so those are pooled here.
    """

    def __init__(
        self,
        table: EmbeddingTable,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        freeze: bool = False,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        super().__init__(table, padding_idx, freeze)
        self.mode, self.include_last_offset = mode, include_last_offset

    def _splits(self, input: torch.Tensor, offsets: torch.Tensor | None) -> Ints:
        if input.dim() == 2 and offsets is None:
            return np.arange(input.shape[0] + 1, dtype=np.int64) * input.shape[1]
        if input.dim() != 1 or offsets is None or offsets.dim() != 1:
            raise ValueError("input must be a matrix without offsets, or a vector with a vector of offsets")
        splits = _own_keys(offsets) if self.include_last_offset else np.append(_own_keys(offsets), len(input))
        if not splits.size or splits[0] != 0 or splits[-1] != len(input) or (np.diff(splits) < 0).any():
            raise ValueError(f"offsets must rise from 0 and stay within the {len(input)} ids")
        return splits

    def _request(
        self, input: torch.Tensor, offsets: torch.Tensor | None, weights: torch.Tensor | None
    ) -> tuple[_Request, Ints, torch.Tensor | None]:
        """Also the splits and the weights, without padding. A request with no splits is to be pooled here."""
        if weights is not None and (self.mode != "sum" or weights.shape != input.shape):
            raise ValueError("per_sample_weights need mode 'sum', and the shape of the input")
        keys, splits = _own_keys(input).ravel(), self._splits(input, offsets)
        weights = None if weights is None else weights.reshape(-1).float()
        if self.padding_idx is not None:
            is_real = keys != self.padding_idx
            keys, splits = keys[is_real], np.append(0, np.cumsum(is_real))[splits]
            weights = None if weights is None else weights[torch.from_numpy(is_real)]
        if self.mode == "max" or (weights is not None and weights.requires_grad):
            return _Request(keys), splits, weights
        own_weights = None if weights is None else weights.cpu().numpy().copy()
        return _Request(keys, splits, own_weights, self.mode), splits, weights

    def prefetch(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> None:
        """Starts the lookup of a later `forward` with equal input. It may miss the pushes that come in between."""
        self._prefetch(self._request(input, offsets, per_sample_weights)[0])

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        request, splits, weights = self._request(input, offsets, per_sample_weights)
        rows = self._look_up(request, input.device)
        if request.splits is not None:
            return rows
        places, starts = torch.arange(len(rows), device=rows.device), torch.from_numpy(splits[:-1]).to(rows.device)
        return torch.nn.functional.embedding_bag(places, rows, starts, mode=self.mode, per_sample_weights=weights)
