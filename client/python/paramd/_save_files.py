"""Reads a save into NumPy, with no daemon. server/durable/saves/format.h describes the files."""

import itertools
import math
import os
import struct
import zlib
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import numpy as np

from paramd import _manifest
from paramd._contents import Contents, _state_of
from paramd._errors import DataLoss, InvalidArgument, NotFound, Unimplemented
from paramd._manifest import Message
from paramd._save_info import describe
from paramd._values import Array

_FORMAT = 2
_MAGIC = b"PDSAVE\r\n"
_MANIFEST_HEAD, _BLOCK_HEAD = struct.Struct("<8sII"), struct.Struct("<II")
_ROWS, _CANDIDATES, _KEPT = range(3)
# The floats of optimizer state for each float of a row, and for each row.
_STATE_FLOATS = {"sgd": (0, 0), "adagrad": (1, 0), "rowwise_adagrad": (0, 1), "adam": (2, 0), "ftrl": (2, 0)}


class _Block(NamedTuple):
    kind: int
    keys: Array
    last_used: Array
    payloads: Array  # a row for each key: its words of 4 bytes, or its one count of sightings

    def take(self, chosen: Array) -> "_Block":
        return _Block(self.kind, self.keys[chosen], self.last_used[chosen], self.payloads[chosen])


def _split_blocks(data: bytes, row_words: int) -> list[_Block]:
    """The arrays share the bytes."""
    blocks, at = [], 0
    while at < len(data):
        kind, count = _BLOCK_HEAD.unpack_from(data, at)
        if kind > _KEPT:
            raise ValueError(f"a block is of the kind {kind}")
        at += _BLOCK_HEAD.size
        width = row_words if kind == _ROWS else 1
        with_payload = 0 if kind == _KEPT else count
        keys = np.frombuffer(data, "<i8", count, at)
        last_used = np.frombuffer(data, "<u4", with_payload, at + keys.nbytes)
        at += keys.nbytes + last_used.nbytes
        payloads = np.frombuffer(data, "<f4" if kind == _ROWS else "<u4", with_payload * width, at)
        at += payloads.nbytes
        blocks.append(_Block(kind, keys, last_used, payloads.reshape(with_payload, width)))
    return blocks


def _value_words(dtype: str, dim: int) -> int:
    """How many words of 4 bytes the values of a row take."""
    size = {"float32": 4 * dim, "bfloat16": 2 * dim, "float16": 2 * dim, "int8": 8 + dim}[dtype]
    return (size + 3) // 4


def _widen(words: Array, dtype: str, dim: int) -> Array:
    if dtype == "bfloat16":
        return (words.view("<u2")[:, :dim].astype(np.uint32) << 16).view(np.float32)
    if dtype == "float16":
        return words.view("<f2")[:, :dim].astype(np.float32)
    if dtype == "int8":
        scales, offsets, levels = words[:, 0:1], words[:, 1:2], words.view(np.uint8)[:, 8 : 8 + dim]
        values: Array = offsets + scales * levels
        return values
    return words


def _is_plain_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


def _keys_of(blocks: list[_Block]) -> Array:
    return np.concatenate([np.empty(0, np.int64), *(block.keys for block in blocks)])


def _keep(blocks: list[_Block], keys: Array, *, invert: bool) -> list[_Block]:
    is_kept = np.isin(_keys_of(blocks), keys, invert=invert)
    edges = itertools.pairwise(itertools.accumulate((len(block.keys) for block in blocks), initial=0))
    return [block.take(is_kept[begin:end]) for block, (begin, end) in zip(blocks, edges)]


def _join(blocks: list[_Block], kind: int, no_payloads: Array) -> tuple[Array, Array, Array]:
    """The keys, ages and payloads of one kind, sorted by key."""
    own = [block for block in blocks if block.kind == kind]
    keys = _keys_of(own)
    ages = np.concatenate([np.empty(0, np.int64), *(block.last_used for block in own)])
    order = np.argsort(keys)
    return keys[order], ages[order], np.concatenate([no_payloads, *(block.payloads for block in own)])[order]


class SaveReader:
    """What `read_save` returns. `info` says what the save holds. All that it reads is checked."""

    def __init__(self, location: str, open_file: Callable[[str], BinaryIO]) -> None:
        self._folder, self._open_file = location.rstrip("/"), open_file
        path = f"{self._folder}/save.manifest"
        try:
            with open_file(path) as file:
                data = file.read()
        except FileNotFoundError:
            raise NotFound(f"there is no complete save at {location}: it has no save.manifest") from None
        magic, version, crc32 = _MANIFEST_HEAD.unpack_from(data.ljust(_MANIFEST_HEAD.size, b"\0"))
        if magic == _MAGIC and version > _FORMAT:
            raise Unimplemented(f"{path} has format {version}, and this paramd reads up to {_FORMAT}")
        message = data[_MANIFEST_HEAD.size :]
        if magic != _MAGIC or not version or zlib.crc32(message) != crc32:
            raise DataLoss(f"{path} is damaged, or is not the manifest of a save")
        try:
            self._manifest = _manifest.decode(message)
            self.info = describe(location, self._manifest)
        except (ValueError, LookupError, OverflowError) as error:
            raise DataLoss(f"{path} is malformed: {error!r}") from None

    def table(self, name: str) -> Contents:
        """All that the table knew, sorted by key, as its `contents()` gave it and as `replace` takes it."""
        if name not in self.info.tables:
            raise NotFound(f"the save {self.info.location} has no table {name!r}")
        info = self.info.tables[name]
        dim, optimizer = info.settings.dim, info.settings.optimizer.kind
        for_each_float, for_each_row = _STATE_FLOATS[optimizer]
        value_words = _value_words(info.settings.dtype, dim)
        row_words = value_words + for_each_float * dim + for_each_row
        shards = next(table.shards for table in self._manifest.tables if table.name == name)
        blocks = [block for shard in shards for block in self._read_shard(shard, row_words)]
        keys, ages, rows = _join(blocks, _ROWS, np.empty((0, row_words), np.float32))
        candidate_keys, candidate_ages, sightings = _join(blocks, _CANDIDATES, np.empty((0, 1), np.int64))
        values = _widen(np.ascontiguousarray(rows[:, :value_words]), info.settings.dtype, dim)
        state = _state_of(np.ascontiguousarray(rows[:, value_words:]), optimizer)
        candidates = candidate_keys, candidate_ages, sightings.ravel()
        return Contents(keys, values, state, ages, *candidates, info.step, info.settings)

    def variable(self, name: str, daemon: int | None = None) -> Array:
        """`daemon` is an index into `info.daemons`, for a name that several of them had."""
        found = [
            (info, stored.value)
            for info, stored in zip(self.info.variables, self._manifest.variables)
            if info.name == name and daemon in (None, info.daemon)
        ]
        if not found:
            raise NotFound(f"the save {self.info.location} has no variable {name!r}")
        if len(found) > 1:
            raise InvalidArgument(f"{name!r} was saved on the daemons {[info.daemon for info, _ in found]}: choose one")
        [(info, extent)] = found
        data = self._read(extent)
        if info.dtype.kind != "O":
            return np.frombuffer(data, info.dtype).reshape(info.shape).copy()
        lengths = np.frombuffer(data, "<u8", math.prod(info.shape))
        edges = itertools.pairwise(itertools.accumulate(lengths.tolist(), initial=lengths.nbytes))
        return np.array([data[begin:end] for begin, end in edges], object).reshape(info.shape)

    def _read(self, extent: Message) -> bytes:
        if not _is_plain_name(extent.file) or (extent.folder and not _is_plain_name(extent.folder)):
            raise DataLoss(f"the manifest of {self.info.location} is malformed in the name of a file")
        parent, slash, own_name = self._folder.rpartition("/")
        path = f"{parent}{slash}{extent.folder or own_name}/{extent.file}"
        try:
            with self._open_file(path) as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(min(extent.offset, size))
                data = file.read(min(extent.size, size))
        except FileNotFoundError:
            cause = f"builds on {extent.folder!r} beside it, which lacks" if extent.folder else "lacks"
            raise DataLoss(f"the save {self.info.location} {cause} the file {extent.file}") from None
        if len(data) != extent.size or zlib.crc32(data) != extent.crc32:
            raise DataLoss(f"{path} is damaged or cut short in the {extent.size} bytes from offset {extent.offset}")
        return data

    def _read_shard(self, shard: Message, row_words: int) -> list[_Block]:
        """Its keys, each once and with its age in place of its last use."""
        blocks: list[_Block] = []
        for scan in shard.scans:
            try:
                scanned = _split_blocks(self._read(scan.blocks), row_words)
            except (ValueError, struct.error) as error:
                raise DataLoss(f"the file {scan.blocks.file} of {self.info.location} is malformed: {error}") from None
            changed = [block for block in scanned if block.kind != _KEPT]
            if scan.keeps_only_listed:
                blocks = _keep(blocks, _keys_of([block for block in scanned if block.kind == _KEPT]), invert=False)
            elif blocks:
                blocks = _keep(blocks, _keys_of(changed), invert=True)
            blocks += changed
        aged = [block._replace(last_used=np.uint32(shard.pushes % 2**32) - block.last_used) for block in blocks]
        max_age = min(shard.settings.max_age, 2**32 - 1)
        return [block.take(block.last_used <= max_age) for block in aged] if max_age > 0 else aged


def _open_on_disk(path: str) -> BinaryIO:
    return open(path, "rb")


def read_save(location: str | os.PathLike[str], *, open_file: Callable[[str], BinaryIO] | None = None) -> SaveReader:
    """Opens a save with no daemon.

    `open_file` opens a path as a binary file that can seek, or raises FileNotFoundError. A bucket needs one.
    """
    path = os.fspath(location)
    if open_file is not None:
        return SaveReader(path, open_file)
    path = path.removeprefix("file://")
    if path.startswith("s3://"):
        raise InvalidArgument(f"to read {path}, pass `open_file`, such as the `open` of an s3fs.S3FileSystem")
    return SaveReader(os.path.abspath(path), _open_on_disk)
