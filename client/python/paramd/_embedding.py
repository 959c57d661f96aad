"""An embedding table over one daemon or several.

Pickles name EmbeddingTable, Rows, TableStats and _unpickle by this module, so it must keep them.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from ctypes import byref, c_int64, c_void_p
from types import EllipsisType
from typing import Any, Self

from numpy.typing import ArrayLike

from paramd import _accesses, _blocking, _contents, _library
from paramd._accesses import Accesses
from paramd._calls import Handle
from paramd._catalog import Daemons, Members, borrow, connect, name_of
from paramd._client import Client
from paramd._contents import Contents, Rows
from paramd._keys import Floats, Mode, as_keys
from paramd._library import AttachOptions, TableSpec, check, int64, lib, milliseconds, text
from paramd._rules import SGD, Normal, Optimizer, Uniform
from paramd._settings import WIRE_DTYPES, TableSettings, TableStats, dtype_name, settings_of, spec_of, stats_of
from paramd._steps import Team

_UNCHANGED = -1  # to pd_sharded_table_configure


class EmbeddingTable:
    """Rows of `dim` floats under 64-bit keys, made on first use and updated on the daemons. For any number of threads.

    Every worker makes the same call, with the daemons in the same order, or with any members of a replicated cluster.
    The first creates the table. A pickled table opens the same one, and never creates it. A call rides out a lost
    connection, a restart or a failover, and counts once. DataLoss means that a shard has lost its state or gone back in
    time: restore that, delete the table, or call `accept_loss`.
    """

    name: str
    id: int  # a random number that the table got when it was made
    clients: list[Client]
    state_size: int  # how many floats of optimizer state a row has
    read_only: bool
    _learning_rate: float | None
    _is_rate_set = False  # whether the program has assigned it; paramd.torch then lets no scheduler scale it
    _rate_guard: Callable[[], None] | None = None  # It raises if the rate may not be assigned; see paramd.tensorflow.
    _wire_dtype = "float32"

    # ---- Opening ----

    def __init__(
        self,
        daemons: Daemons,
        name: str,
        dim: int,
        *,
        optimizer: Optimizer = SGD(),  # noqa: B008 - frozen
        initializer: Normal | Uniform = Normal(),  # noqa: B008
        seed: int | None = None,
        admit_after: int = 1,
        max_age: int | None = None,
        max_bytes: int | None = None,
        dtype: object = "float32",
        on_disk: bool = False,
        wire_dtype: object = "float32",
        timeout: float | None = None,
    ) -> None:
        """`daemons` are clients or addresses, which may be one string with commas.

        Without a `seed`, a new table takes one from its name, and one that exists keeps its own. A key gets its row in
        the `admit_after`th training pull that has it, and reads as zeros until then. It is dropped when it has not been
        used for `max_age` pushes, or to keep its shard within `max_bytes`.

        With a `dtype` of "bfloat16" or "float16", values take half the memory. They are still computed and returned as
        float32. Rows of "int8" can be assigned and read, but not trained. `wire_dtype` sets the property of that name.

        With `on_disk`, each daemon keeps only the hot rows in memory, and the rest in its state directory. Results are
        the same.

        `timeout` is for this call and each later one, in seconds. Calls that move rows in or out have it for each page,
        so that a table of any size can be moved. Without one, a call fails after an outage of 60 seconds.
        """
        limits = admit_after, max_age, max_bytes
        spec = spec_of(name, TableSettings(dim, optimizer, initializer, seed, *limits, dtype_name(dtype), on_disk))
        spec.timeout_ms = milliseconds(timeout)
        wire_dtype = dtype_name(wire_dtype, WIRE_DTYPES)
        self.clients, self.read_only, self._timeout = connect(daemons), False, timeout
        self._learning_rate = optimizer.learning_rate
        self._open(lib().pd_sharded_table_open, byref(spec))
        self.wire_dtype = wire_dtype

    @classmethod
    def open(
        cls,
        daemons: Daemons,
        name: str,
        read_only: bool = False,
        *,
        timeout: float | None = None,
        accept_loss: bool = False,
        learning_rate: float | None = None,
        wire_dtype: object = "float32",
    ) -> Self:
        """Opens a table that exists, with the settings that it has, or raises NotFound.

        With `read_only`, pulls do not train and changes raise FailedPrecondition. The daemons keep no learning rate,
        so a push needs one from here. `accept_loss` first does what the method of that name does.

        The daemons may be followers, which only serve reads. Calls then go to the first that works.
        """
        wire_dtype = dtype_name(wire_dtype, WIRE_DTYPES)
        table = cls._attach(daemons, name, 0, read_only, timeout, accept_loss, learning_rate)
        table.wire_dtype = wire_dtype
        return table

    @classmethod
    def _attach(
        cls,
        daemons: Daemons,
        name: str,
        table_id: int,
        read_only: bool,
        timeout: float | None,
        accept_loss: bool,
        learning_rate: float | None,
        cluster_id: int = 0,
    ) -> Self:
        options = AttachOptions(table_id, milliseconds(timeout), read_only, accept_loss, cluster_id)
        table = cls.__new__(cls)
        table.clients, table.read_only, table._timeout = connect(daemons), bool(read_only), timeout
        table._learning_rate = learning_rate
        table._open(lib().pd_sharded_table_attach, text(name), byref(options))
        return table

    def _open(self, function: Callable[..., int | None], *arguments: object) -> None:
        def open_table() -> None:
            pointer = c_void_p()
            with borrow(self.clients) as clients:
                check(function(clients, len(clients), *arguments, byref(pointer)))
            self._adopt(pointer)

        _blocking.call(open_table)

    def _derive(self, function: Callable[..., int | None], argument: object) -> "EmbeddingTable":
        """The new table that a function of the library makes of this one."""
        table = EmbeddingTable.__new__(EmbeddingTable)
        table.clients, table.read_only, table._timeout = self.clients, False, self._timeout
        table._learning_rate, table._is_rate_set = self._learning_rate, self._is_rate_set

        def derive(source: int) -> None:
            pointer = c_void_p()
            check(function(source, argument, byref(pointer)))
            table._adopt(pointer)

        self._ask(derive)
        table.wire_dtype = self.wire_dtype
        return table

    def _adopt(self, pointer: c_void_p) -> None:
        spec = TableSpec()
        lib().pd_sharded_table_spec(pointer, byref(spec))
        self.name, self.id = name_of(spec), lib().pd_sharded_table_id(pointer)
        self._cluster_id: int = lib().pd_sharded_table_cluster_id(pointer)
        self.state_size = lib().pd_sharded_table_state_size(pointer)
        self._handle = Handle(self, pointer, lib().pd_sharded_table_close, f"the table {self.name}", needs=self.clients)
        # The C extension reads these two.
        self._loans = self._handle.loans
        self._dim: int = spec.dim

    def _ask(self, function: Callable[..., int | None], *arguments: object) -> None:
        """Calls a blocking function of the table. The arguments must own their memory, for they may outlive Ctrl-C."""

        def ask() -> None:
            with self._handle as table:
                check(function(table, *arguments))

        _blocking.call(ask)

    @property
    def dim(self) -> int:
        return self._dim

    @property
    def learning_rate(self) -> float | None:
        """This object's alone, so that a schedule may change it."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float | None) -> None:
        if self._rate_guard is not None:
            self._rate_guard()
        self._learning_rate, self._is_rate_set = rate, True

    @property
    def wire_dtype(self) -> str:
        """This object's alone: with "bfloat16" or "float16", its pulls and pushes move half the bytes, and round."""
        return self._wire_dtype

    @wire_dtype.setter
    def wire_dtype(self, dtype: object) -> None:
        name = dtype_name(dtype, WIRE_DTYPES)
        with self._handle as table:
            check(lib().pd_sharded_table_set_wire_dtype(table, text(name)))
        self._wire_dtype = name

    @property
    def settings(self) -> TableSettings:
        """As last heard from the daemons. `stats()` asks them again."""
        spec = TableSpec()
        with self._handle as table:
            lib().pd_sharded_table_spec(table, byref(spec))
            return settings_of(spec)

    # ---- Training ----

    def pull(
        self,
        keys: ArrayLike,
        *,
        splits: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        mode: Mode = "sum",
        training: bool = True,
        out: Floats | None = None,
    ) -> Floats:
        """The rows of `keys`, of any shape. Without `training` the table does not change.

        With `splits`, they are pooled into bags: bag b is the sum or mean of `keys[splits[b]:splits[b + 1]]`, each
        times its weight.
        """
        accesses = self._access(keys, splits, weights, mode, out, True)
        _accesses.pull(accesses, training)
        rows: Floats = accesses.rows()[0]
        return rows

    def pull_async(
        self,
        keys: ArrayLike,
        *,
        splits: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        mode: Mode = "sum",
        training: bool = True,
        out: Floats | None = None,
    ) -> Future[Floats]:
        """As `pull`, but returns at once. Calls in flight together may take effect in any order."""
        accesses = self._access(keys, splits, weights, mode, out, True)
        return _accesses.pull_async(accesses, (self,), training, accesses.rows()[0])

    def push(
        self,
        keys: ArrayLike,
        gradients: ArrayLike,
        *,
        splits: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        mode: Mode = "sum",
        team: Team | None = None,
    ) -> None:
        """One step of the optimizer, given the gradient of what `pull` returned. Repeated keys are summed.

        If any gradient is not finite, nothing changes. With a `team`, it waits for all workers and applies their mean.
        """
        accesses = self._access(keys, splits, weights, mode, gradients, False)
        _accesses.push(accesses, (self,), None, team)

    def push_async(
        self,
        keys: ArrayLike,
        gradients: ArrayLike,
        *,
        splits: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        mode: Mode = "sum",
    ) -> Future[None]:
        """As `push`, but returns at once. The arrays are not copied, so leave them alone until it is done."""
        accesses = self._access(keys, splits, weights, mode, gradients, False)
        return _accesses.push_async(accesses, (self,), None)

    def _access(self, keys: Any, splits: Any, weights: Any, mode: Mode, rows: Any, is_pull: bool) -> Accesses:
        if keys is None or (rows is None and not is_pull):  # which a group takes to mean "leave it out"
            raise TypeError("keys must be integers, and gradients floats, not None")
        return _accesses.from_lists((self,), (keys,), (splits,), (weights,), (mode,), (rows,), is_pull)

    # ---- Moving rows ----

    def assign(self, keys: ArrayLike, values: ArrayLike, state: ArrayLike | None = None, step: int = 0) -> None:
        """Sets rows. Without `state` their optimizer starts afresh. The count of pushes moves forward to `step`."""
        _contents.assign(self, keys, values, state, step)

    def pages(self, rows: int | None = None) -> Iterator[Rows]:
        """All rows, in no order, at most `rows` at a time. Training may go on; rows come as they are when read."""
        return _contents.row_pages(self, rows)

    def export(self) -> Rows:
        """All rows, sorted by key."""
        return _contents.all_rows(self)

    def content_pages(self, keys: int | None = None) -> Iterator[Contents]:
        """As `pages`, but with all that the table knows. There is at least one page."""
        return _contents.content_pages(self, keys)

    def contents(self) -> Contents:
        """All that the table knows, sorted by key."""
        return _contents.all_contents(self)

    def replace(self, contents: Contents | Iterable[Contents]) -> None:
        """Makes the table exactly what `contents` or `content_pages` gave, for all of its users.

        It takes their step, seed and initializer too, and keeps its other settings. The table is untouched until all
        pages have arrived, so the daemons need room for both.
        """
        _contents.replace(self, contents)

    def clone(self, name: str | None = None) -> "EmbeddingTable":
        """A copy, made on the daemons. Without a name it is temporary, and is deleted with the returned object."""
        return self._derive(lib().pd_sharded_table_clone, None if name is None else text(name))

    # ---- Upkeep ----

    def remove(self, keys: ArrayLike) -> None:
        ids = as_keys(keys)
        self._ask(lib().pd_sharded_table_remove, ids.ctypes.data_as(c_void_p), ids.size)

    def sweep(self) -> int:
        """Frees all that is older than `max_age`, which training does bit by bit. Returns how many rows."""
        evictions = c_int64()
        self._ask(lib().pd_sharded_table_sweep, byref(evictions))
        return evictions.value

    def stats(self) -> TableStats:
        stats = _library.TableStats()
        self._ask(lib().pd_sharded_table_stats, byref(stats))
        return stats_of(stats)

    def configure(
        self,
        *,
        admit_after: int | EllipsisType = ...,
        max_age: int | None | EllipsisType = ...,
        max_bytes: int | None | EllipsisType = ...,
    ) -> None:
        """Changes the settings that are given, for all of the table's users. None lifts a limit."""
        numbers = []
        for setting, given in {"admit_after": admit_after, "max_age": max_age, "max_bytes": max_bytes}.items():
            if isinstance(given, EllipsisType):
                numbers.append(_UNCHANGED)
            elif given is not None and given < 0:
                raise ValueError(f"{setting} must not be negative, but it is {given}")
            else:
                numbers.append(int64(given or 0, setting))
        self._ask(lib().pd_sharded_table_configure, *numbers)

    def accept_loss(self) -> None:
        """After DataLoss: all users go on with the shards as they are now. Those that are missing start empty."""
        self._ask(lib().pd_sharded_table_accept_loss)

    def delete(self) -> None:
        """Frees the table on the daemons, for all of its users."""
        self._ask(lib().pd_sharded_table_destroy)

    def close(self) -> None:
        """The table stays on the daemons, unless it is a temporary clone."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _whereabouts(self) -> list[Client] | Members:
        if not self._cluster_id:
            return self.clients
        with self._handle as table:
            return Members.last_known(
                self._cluster_id, self.clients, functools.partial(lib().pd_sharded_table_members, table)
            )

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"learning_rate": self._learning_rate, "is_rate_set": self._is_rate_set, "wire_dtype": self.wire_dtype}
        return _unpickle, (self._whereabouts(), self.name, self.id, self.read_only, self._timeout), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._learning_rate = state["learning_rate"]
        self._is_rate_set = state.get("is_rate_set", False)  # The first release's pickles lack it.
        self.wire_dtype = state.get("wire_dtype", "float32")

    def __repr__(self) -> str:
        return f"<paramd.EmbeddingTable {self.name!r} of dim {self.dim} at {','.join(c.target for c in self.clients)}>"


def _unpickle(
    daemons: list[Client] | Members, name: str, table_id: int, read_only: bool, timeout: float | None
) -> EmbeddingTable:
    if isinstance(daemons, Members):
        clients = daemons.connect()
        return EmbeddingTable._attach(clients, name, table_id, read_only, timeout, False, None, daemons.cluster_id)
    return EmbeddingTable._attach(daemons, name, table_id, read_only, timeout, False, None)
