"""A connection to one daemon, and the graphs that are registered on it."""

import ctypes
import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from ctypes import byref, c_void_p
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from paramd import _blocking, _calls, _values
from paramd._calls import Call, Handle, Result
from paramd._graph import Graph
from paramd._library import (
    ClientOptions,
    FetchBuffer,
    RunSpec,
    SubgraphSpec,
    TlsOptions,
    Value,
    check,
    int64,
    lib,
    milliseconds,
    text,
    texts,
)
from paramd._values import Array

_PATHS = ("auto", "star", "grpc")


@dataclasses.dataclass(frozen=True)
class TLS:
    """PEM files. Without `ca_file`, the system's authorities are trusted."""

    ca_file: str | os.PathLike[str] | None = None
    cert_file: str | os.PathLike[str] | None = None
    key_file: str | os.PathLike[str] | None = None
    server_name: str | None = None


@dataclasses.dataclass(frozen=True)
class ClientSettings:
    """How a Client connects, whatever its target."""

    path: Literal["auto", "star", "grpc"] = "auto"
    connect_timeout: float = 10
    tls: TLS | None = None


@dataclasses.dataclass(frozen=True)
class Registration:
    """What Client.register has sent, so that a TensorFlow op can register the graph again."""

    graph_def: bytes = b""
    feeds: tuple[str, ...] = ()
    fetches: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    clear_devices: bool = False
    collective_key: int = 0


def _names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _short(name: str) -> str:
    return name.removesuffix(":0")


class Client:
    """A connection to the daemon at HOST:PORT, for any number of threads.

    It reconnects by itself, but never repeats a run that may have been applied: that raises Unavailable. Calls on
    embedding tables are repeated, and count once. A pickled client connects anew, so it can be given to a process that
    multiprocessing spawns.
    """

    def __init__(
        self,
        target: str,
        *,
        path: Literal["auto", "star", "grpc"] = "auto",
        connect_timeout: float = 10,
        lazy: bool = False,
        tls: TLS | None = None,
    ) -> None:
        """Waits for the daemon for up to `connect_timeout` seconds; with `lazy`, the first call does."""
        if path not in _PATHS:
            raise ValueError(f"path must be one of {_PATHS}, not {path!r}")
        options = ClientOptions(_PATHS.index(path), milliseconds(connect_timeout) or 2**31 - 1, lazy)
        if tls:
            files = [item and text(os.fsencode(item)) for item in dataclasses.astuple(tls)]
            options.tls = ctypes.pointer(TlsOptions(*files))
        _calls.start_threads()

        def connect() -> Handle:
            pointer = c_void_p()
            check(lib().pd_connect(text(target), byref(options), byref(pointer)))
            return Handle(self, pointer, lib().pd_client_close, f"the client of {target}", lib().pd_client_shut_down)

        self.target = target
        self._handle = _blocking.call(connect)
        self._settings = ClientSettings(path, connect_timeout, tls)
        self._again = functools.partial(Client, target, path=path, connect_timeout=connect_timeout, lazy=lazy, tls=tls)

    @property
    def path(self) -> str | None:
        """ "star" or "grpc"; None while there is no connection."""
        with self._handle as client:
            number = lib().pd_client_path(client)
        return _PATHS[number] if number else None

    def register(
        self,
        graph: Graph | bytes,
        *,
        feeds: str | Iterable[str] = (),
        fetches: str | Iterable[str] = (),
        targets: str | Iterable[str] = (),
        clear_devices: bool = False,
        collective_key: int = 0,
        timeout: float | None = None,
    ) -> "Subgraph":
        """Compiles the part of a Graph, or of a binary GraphDef, that the fetches and targets need.

        A graph with collective ops needs a `collective_key`: any number but 0, the same on all members.
        """
        graph_def = graph.graph_def() if isinstance(graph, Graph) else graph
        fed, fetched, targeted = _names(feeds), _names(fetches), _names(targets)
        sent = Registration(graph_def, tuple(fed), tuple(fetched), tuple(targeted), clear_devices, collective_key)
        lists = texts(fed), texts(fetched), texts(targeted)
        spec, pointer = SubgraphSpec(None, graph_def, len(graph_def), *lists, clear_devices), c_void_p()
        spec.collective_key = int64(collective_key, "collective_key")

        def register() -> Subgraph:
            with self._handle as client:
                check(lib().pd_register(client, byref(spec), byref(pointer)))
            return Subgraph(self, pointer, dict(graph._feed_types) if isinstance(graph, Graph) else {}, sent)

        return _blocking.call(register, timeout)

    def open(self, handle: str) -> "Subgraph":
        """A graph that somebody else has registered. Its fetches come back without ":0" in their names."""
        pointer = c_void_p()
        with self._handle as client:
            check(lib().pd_subgraph_open(client, text(handle), byref(pointer)))
        return Subgraph(self, pointer, {}, Registration())

    def close(self) -> None:
        """Cancels the calls in flight. Graphs, variables and tables stay on the daemon."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._again, ()

    def __repr__(self) -> str:
        return f"paramd.Client({self.target!r})"


class Subgraph:
    """A registered graph, from Client.register or Client.open."""

    def __init__(
        self, client: Client, pointer: c_void_p, feed_types: dict[str, np.dtype[Any]], registration: Registration
    ) -> None:
        self.client, self._registration = client, registration
        self.handle: str = lib().pd_subgraph_handle(pointer).decode()
        self._feed_types, self._fetches = feed_types, {_short(name): name for name in registration.fetches}
        self._graph = Handle(self, pointer, lib().pd_subgraph_free, "the subgraph")

    def run(
        self,
        feeds: Mapping[str, ArrayLike] | None = None,
        *,
        out: Mapping[str, Array] | None = None,
        timeout: float | None = None,
        step: tuple[int, int] | None = None,
    ) -> dict[str, Array]:
        """Returns the fetches by name, leaving out those on a branch that was not taken.

        `out` has arrays to read fetches straight into. `step` is an id and a number of runs that share it, whose
        _Send and _Recv nodes then meet.
        """
        return self._prepare(feeds or {}, out or {}, timeout, step).wait()

    def run_async(
        self,
        feeds: Mapping[str, ArrayLike] | None = None,
        *,
        out: Mapping[str, Array] | None = None,
        timeout: float | None = None,
        step: tuple[int, int] | None = None,
    ) -> Future[dict[str, Array]]:
        """As `run`, but returns at once. The arrays are not copied, so leave them alone until it is done."""
        return self._prepare(feeds or {}, out or {}, timeout, step).future(cancellable=True)

    def request_new_sequence(self) -> None:
        """For a graph with a collective key; see Group.rejoin."""
        with self._graph as graph:
            lib().pd_request_new_sequence(graph)

    def deregister(self, *, timeout: float | None = None) -> None:
        """Removes the graph from the daemon, for all of its users."""

        def deregister() -> None:
            with self._graph as graph:
                check(lib().pd_deregister(graph))

        _blocking.call(deregister, timeout)

    def _prepare(
        self,
        feeds: Mapping[str, ArrayLike],
        out: Mapping[str, Array],
        timeout: float | None,
        step: tuple[int, int] | None,
    ) -> Call[dict[str, Array]]:
        values = [
            _values.to_value(name, _values.as_array(value, self._feed_types.get(_short(name)), f"the feed {name}"))
            for name, value in feeds.items()
        ]
        buffers = {_short(name): array for name, array in out.items()}
        for name, array in buffers.items():
            _values.check_buffer(array, f"out[{name!r}]")
            if self._fetches and name not in self._fetches:
                raise ValueError(f"out has {name!r}, which is not among the fetches {list(self._fetches.values())}")
        spec = RunSpec(feed_count=len(values), buffer_count=len(buffers), timeout_ms=milliseconds(timeout))
        spec.feeds = (Value * len(values))(*(value for value, _ in values))
        spec.contents = values  # keeps the arrays alive
        if buffers:
            spec.buffers = (FetchBuffer * len(buffers))(
                *(FetchBuffer(text(name), array.ctypes.data, array.nbytes) for name, array in buffers.items())
            )
        if step:
            spec.step_id, spec.graph_count = int64(step[0], "the step's id"), step[1]

        def begin(context: int, call: c_void_p) -> Any:
            spec.context = context
            with self._graph as graph:
                return lib().pd_run_async(graph, byref(spec), _calls.on_done, byref(call))

        return Call(begin, lambda result: self._read_fetches(result, buffers))

    def _read_fetches(self, result: Result, buffers: dict[str, Array]) -> dict[str, Array]:
        fetches = {}
        for index in range(lib().pd_result_count(result.pointer)):
            value = lib().pd_result_at(result.pointer, index).contents
            if value.dead:
                continue
            name = value.name.decode()
            array = _values.fetched_array(value, result, buffers.get(_short(name)))
            fetches[self._fetches.get(_short(name), _short(name))] = array
        return {name: fetches.pop(name) for name in self._fetches.values() if name in fetches} | fetches
