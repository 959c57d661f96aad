"""A table in a layer's config, as JSON. It has the table's whereabouts and settings, and no rows."""

import dataclasses
import os
import secrets
import weakref
from typing import Any

from paramd._catalog import Members, _client_of
from paramd._client import TLS, ClientSettings
from paramd._embedding import EmbeddingTable
from paramd._library import lib
from paramd._settings import _OPTIMIZERS
from paramd.tensorflow._keras.errors import Unsupported
from paramd.tensorflow._keras.stand_in import Link
from paramd.tensorflow._keras.weights import INITIALIZERS
from paramd.tensorflow._workers import Workers

Config = dict[str, Any]

_VERSION = 1

# By the id of each table that this process has made a layer on: the links that are alive, each with a random token.
_users: dict[int, weakref.WeakKeyDictionary[Link, str]] = {}
# By the token of a link in a config: the table that a layer which shared one with that link has just got.
_promised: weakref.WeakValueDictionary[str, EmbeddingTable] = weakref.WeakValueDictionary()
_original_names: weakref.WeakKeyDictionary[EmbeddingTable, str] = weakref.WeakKeyDictionary()  # of temporary tables


def note_use(link: Link) -> None:
    _users.setdefault(link.table.id, weakref.WeakKeyDictionary())[link] = secrets.token_hex(8)


def note_weights(link: Link) -> None:
    """A model that gets its weights has all its layers, so any later layer is another model's."""
    for token, table in list(_promised.items()):
        if table is link.table:
            del _promised[token]


def _describe_daemon(address: str, settings: ClientSettings) -> Config:
    tls = settings.tls and {name: item and os.fspath(item) for name, item in dataclasses.asdict(settings.tls).items()}
    return {"address": address, "path": settings.path, "connect_timeout": settings.connect_timeout, "tls": tls}


def describe(link: Link) -> Config:
    table = link.table
    whereabouts, settings = table._whereabouts(), table.settings
    if isinstance(whereabouts, Members):
        daemons = [_describe_daemon(address, whereabouts.settings) for address in whereabouts.addresses]
    else:
        daemons = [_describe_daemon(client.target, client._settings) for client in whereabouts]
    tokens = dict(_users[table.id])
    token = tokens.pop(link)
    return {
        "version": _VERSION,
        "token": token if tokens else None,
        "shared_with": list(tokens.values()),
        "daemons": daemons,
        "name": _original_names.get(table, table.name),
        "settings": dataclasses.asdict(settings),
        "optimizer": settings.optimizer.kind,
        "initializer": type(settings.initializer).__name__,
        "read_only": table.read_only,
        "timeout": table._timeout,
        "wire_dtype": table.wire_dtype,
        "learning_rate": None if table.learning_rate is None else float(table.learning_rate),
        "is_rate_set": table._is_rate_set,
        "base_rates": dict(link.base_rates),
    }


def _open(config: Config) -> EmbeddingTable:
    clients = []
    for daemon in config["daemons"]:
        tls = TLS(**daemon["tls"]) if daemon["tls"] else None
        clients.append(_client_of(daemon["address"], ClientSettings(daemon["path"], daemon["connect_timeout"], tls)))
    options = {"timeout": config["timeout"], "wire_dtype": config["wire_dtype"]}
    if config["read_only"]:
        return EmbeddingTable.open(clients, config["name"], read_only=True, **options)
    settings = dict(config["settings"])
    rule_options = dict(settings["optimizer"]) | {"learning_rate": config["learning_rate"]}
    settings["optimizer"] = _OPTIMIZERS[config["optimizer"]](**rule_options)
    settings["initializer"] = INITIALIZERS[config["initializer"]](**settings["initializer"])
    table = EmbeddingTable(clients, config["name"], **settings, **options)
    table._is_rate_set = config["is_rate_set"]
    return table


def _empty_twin(table: EmbeddingTable) -> EmbeddingTable:
    if Workers.of_present_strategy().count > 1:
        raise Unsupported(
            f"the table {table.name!r} has had a layer in this process, and the workers cannot share a temporary copy "
            "of it; build the model, and call its load_weights()"
        )
    twin = table._derive(lib().pd_sharded_table_draft, None)
    _original_names[twin] = table.name
    return twin


def table_of(config: Config) -> EmbeddingTable:
    """A model that is made from a config has weights of its own, so it never gets a table that another model trains.

    Its layers come one by one, and those that shared a table must do so again.
    """
    if config["version"] != _VERSION:
        raise Unsupported(f"the layer's config has version {config['version']}, and this paramd reads {_VERSION}")
    if config["token"] is not None and (promised := _promised.pop(config["token"], None)) is not None:
        return promised
    table = _open(config)
    if table.id in _users and not table.read_only:
        table = _empty_twin(table)
    _promised.update(dict.fromkeys(config["shared_with"], table))
    return table
