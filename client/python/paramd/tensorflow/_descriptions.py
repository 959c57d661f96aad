"""The attrs that tell an op where its table, daemon or team is. client/tensorflow/handles.h has their format."""

import os
import secrets
import weakref

from paramd._catalog import Members
from paramd._client import _PATHS, Client, ClientSettings
from paramd._embedding import EmbeddingTable
from paramd._library import milliseconds, text
from paramd._steps import Team

_FORMAT = 1
_FOREVER_MS = 2**31 - 1

_tables: weakref.WeakKeyDictionary[EmbeddingTable, tuple[str, bytes]] = weakref.WeakKeyDictionary()
_teams: weakref.WeakKeyDictionary[Team, bytes] = weakref.WeakKeyDictionary()


def _fields(**fields: str | int | None) -> bytes:
    """One that is None is left out."""
    fields["format"] = _FORMAT
    return b"".join(text(f"{name}={value}") + b"\0" for name, value in fields.items() if value is not None)


def _file(path: str | os.PathLike[str] | None) -> str | None:
    """A kernel opens the file later, when the working directory may be another."""
    return os.path.abspath(path) if path else None


def describe_settings(settings: ClientSettings) -> bytes:
    tls = settings.tls
    return _fields(
        path=_PATHS.index(settings.path),
        connect_timeout_ms=milliseconds(settings.connect_timeout) or _FOREVER_MS,
        tls=int(tls is not None),
        ca_file=_file(tls.ca_file) if tls else None,
        cert_file=_file(tls.cert_file) if tls else None,
        key_file=_file(tls.key_file) if tls else None,
        server_name=tls.server_name if tls else None,
    )


def _describe(table: EmbeddingTable, daemons: list[Client] | Members, *, read_only: bool) -> bytes:
    if isinstance(daemons, Members):
        places = [(address, daemons.settings) for address in daemons.addresses]
    else:
        places = [(client.target, client._settings) for client in daemons]
    description = _fields(
        table=table.name,
        id=table.id,
        cluster_id=daemons.cluster_id if isinstance(daemons, Members) else None,
        read_only=int(read_only),
        wire_dtype=table.wire_dtype,
        timeout_ms=milliseconds(table._timeout),
    )
    for address, settings in places:
        description += text(f"daemon={address}") + b"\0" + describe_settings(settings)
    return description


def describe_copy(table: EmbeddingTable, followers: list[Client]) -> bytes:
    """Of the table's copy on followers, which need not be running."""
    return _describe(table, followers, read_only=True)


def describe_table(table: EmbeddingTable, *, afresh: bool) -> bytes:
    """Unless it is made `afresh`, the description may name a replicated cluster's members of some time ago."""
    if not isinstance(table, EmbeddingTable):
        raise TypeError(f"expected a paramd.EmbeddingTable, not {table!r}")
    wire_dtype, description = _tables.get(table, ("", b""))
    if afresh or wire_dtype != table.wire_dtype:
        description = _describe(table, table._whereabouts(), read_only=table.read_only)
        _tables[table] = table.wire_dtype, description
    return description


def describe_team(team: Team) -> bytes:
    """The ops join as a member of their own, so a team that they use must not also push from Python."""
    if team not in _teams:
        # The nonce makes each Team object join anew, as it does in Python.
        timeout_ms, nonce = milliseconds(team.timeout) or _FOREVER_MS, secrets.token_hex(8)
        _teams[team] = _fields(team=team.name, rank=team.rank, size=team.size, timeout_ms=timeout_ms, nonce=nonce)
    return _teams[team]
