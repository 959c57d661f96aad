"""Saving, restoring, listing and reading saves."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import paramd
from counting import COUNTING, add_one, assert_same_bits, counts
from harness.crashes import Logged
from harness.tasks import BUILD, free_addresses
from saving import VARIABLES, assert_same_state, cluster, flatten, make_model, read_tables, state_of, train

KEYS = np.arange(100)


@pytest.fixture
def pair():
    with cluster(2) as clients:
        yield clients


def assert_has_variables(client):
    for name, value in VARIABLES.items():
        assert_equal(paramd.Variable(client, name, dtype=value.dtype).read(), value)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_restore_onto_any_number_of_daemons_trains_on_with_the_same_bits(pair, tmp_path, count):
    tables = make_model(pair)
    train(tables, 0, steps=8)
    info, saved = paramd.save(pair, tmp_path / "a"), state_of(pair)
    assert len(saved["adam"].candidate_keys) and saved["adagrad"].ages.max() == 3
    assert (info.tables["sgd"].rows, info.tables["sgd"].step) == (len(saved["sgd"].keys), 8)
    assert_same_state(read_tables(tmp_path / "a"), saved)
    for name, value in VARIABLES.items():
        assert_equal(paramd.read_save(tmp_path / "a").variable(name), value)
    with cluster(count) as others:
        paramd.restore(others, tmp_path / "a")
        assert_same_state(state_of(others), saved)
        assert_has_variables(others[1 % count])
        train(tables, 1)
        train([paramd.EmbeddingTable.open(others, table.name) for table in tables], 1)
        assert_same_state(state_of(others), state_of(pair))


def test_open_tables_groups_teams_and_variables_carry_on(pair, tmp_path):
    tables, bias, team = make_model(pair), paramd.Variable(pair[1], "bias"), paramd.Team("alone", 0, 1)
    group, gradients = paramd.TableGroup(tables), [np.ones((len(KEYS), 3), np.float32)] * len(tables)

    def go_on():
        train(tables, 1)
        group.push([KEYS] * len(tables), gradients)
        group.push([KEYS] * len(tables), gradients, team=team)
        bias.add(np.ones((2, 3)))
        return state_of(pair), bias.read()

    train(tables, 0)
    paramd.save(pair, tmp_path / "a")
    first, first_bias = go_on()
    paramd.restore(pair, tmp_path / "a")
    second, second_bias = go_on()
    assert_same_state(second, first)
    assert_array_equal(second_bias, first_bias)


@pytest.mark.parametrize("lost", [[0], [0, 1]], ids=["one daemon", "all"])
def test_a_restore_mends_daemons_that_have_lost_their_state(tmp_path, lost):
    addresses = free_addresses(2)
    with cluster(2, addresses=addresses) as clients:
        table = paramd.EmbeddingTable(clients, "t", 2, **COUNTING)
        add_one(table, KEYS, 2)
        paramd.save(clients, tmp_path / "a")
        add_one(table, KEYS, 3)
        for index in lost:
            clients.daemons[index].kill()
        with cluster(len(lost), addresses=[addresses[index] for index in lost]):
            with pytest.raises(paramd.DataLoss):
                add_one(table, KEYS)
            paramd.restore(clients, tmp_path / "a")
            add_one(table, KEYS)
            assert counts(table, KEYS) == {3: len(KEYS)}


def test_a_restore_survives_a_power_cut(tmp_path):
    with Logged(tmp_path / "0", simulated=True) as first, Logged(tmp_path / "1", simulated=True) as second:
        clients = [paramd.Client(first.address), paramd.Client(second.address)]
        tables = make_model(clients)
        train(tables, 0)
        paramd.save(clients, tmp_path / "a")
        saved = state_of(clients)
        train(tables, 1)
        tables[0].delete()
        paramd.Variable(clients[1], "bias").add(np.ones((2, 3)))
        paramd.Variable(clients[1], "step", dtype=np.int64).delete()
        paramd.restore(clients, tmp_path / "a")
        first.crash()
        second.crash()
        assert_same_state(state_of(clients), saved)
        assert_has_variables(clients[1])


def test_chosen_tables_and_variables(pair, tmp_path):
    tables = make_model(pair)
    train(tables, 0)
    with tables[0].clone():
        assert len(paramd.save(pair, tmp_path / "all").tables) == len(tables)  # The copy is temporary.
    info = paramd.save(pair, tmp_path / "some", tables=[tables[0], "sgd"], variables=["bias"])
    assert (list(info.tables), [variable.name for variable in info.variables]) == (["adam", "sgd"], ["bias"])
    assert paramd.save(pair, tmp_path / "none", tables=[]).bytes == 0
    saved = state_of(pair)
    train(tables, 1)
    paramd.Variable(pair[1], "bias").add(np.ones((2, 3)))
    later = state_of(pair)
    paramd.restore(pair, tmp_path / "all", tables={"sgd": "sgd", "adam": "old adam"})
    assert_same_state(state_of(pair), later | {"sgd": saved["sgd"], "old adam": saved["adam"]})
    assert_array_equal(paramd.Variable(pair[1], "bias").read(), VARIABLES["bias"] + 1)
    paramd.restore(pair, tmp_path / "all", variables=["bias"])
    assert_has_variables(pair[1])


def test_tables_and_variables_on_some_of_the_daemons_go_back_there(tmp_path):
    with cluster(3) as old, cluster(3) as new, cluster(1) as alone:
        add_one(paramd.EmbeddingTable([old[2], old[0]], "t", 2, **COUNTING), KEYS)
        for index in (0, 1):
            paramd.Variable(old[index], "twin", [index])
        paramd.save(old, tmp_path / "a")
        paramd.restore(new, tmp_path / "a")
        assert counts(paramd.EmbeddingTable.open([new[2], new[0]], "t"), KEYS) == {1: len(KEYS)}
        for index in (0, 1):
            assert paramd.Variable(new[index], "twin", dtype=np.int64).read() == [index]
            assert paramd.read_save(tmp_path / "a").variable("twin", index) == [index]
        with pytest.raises(paramd.FailedPrecondition, match="'twin', and two of those would now be one"):
            paramd.restore(alone, tmp_path / "a")
        with pytest.raises(paramd.FailedPrecondition, match="only 1 of the 2 shards of the table 't'"):
            paramd.save(old[:2], tmp_path / "b")


def test_a_restore_is_refused_if_fewer_shards_would_evict_rows(pair, tmp_path):
    paramd.EmbeddingTable(pair, "t", 2, max_bytes=20_000, **COUNTING).pull(np.arange(800))
    assert paramd.save(pair, tmp_path / "a").tables["t"].rows == 800
    with cluster(1) as alone:
        with pytest.raises(paramd.FailedPrecondition, match="table 't'.* max_bytes of 40000"):
            paramd.restore(alone, tmp_path / "a")
        assert state_of(alone) == {}
        table = paramd.EmbeddingTable(alone, "t", 2, max_bytes=40_000, **COUNTING)
        paramd.restore(alone, tmp_path / "a")
        assert table.stats().rows == 800


def test_with_the_same_room_a_full_table_evicts_what_falls_unevenly_with_a_warning(pair, tmp_path):
    paramd.EmbeddingTable(pair, "t", 2, max_bytes=30_000, **COUNTING).pull(np.arange(10_000))
    saved_rows = paramd.save(pair, tmp_path / "a").tables["t"].rows
    with cluster(3) as three:
        table = paramd.EmbeddingTable(three, "t", 2, max_bytes=20_000, **COUNTING)
        with pytest.warns(UserWarning, match="did not fit") as warned:
            paramd.restore(three, tmp_path / "a")
        assert str(warned[0].message).startswith(f"{saved_rows - table.stats().rows} saved rows")


# ---- Increments ----


def test_an_increment_has_only_the_changes(pair, tmp_path):
    table = paramd.EmbeddingTable(pair, "t", 64, **COUNTING)
    add_one(table, np.arange(20_000))
    whole = paramd.save(pair, tmp_path / "0")
    add_one(table, KEYS)
    changes = paramd.save(pair, tmp_path / "1", base=tmp_path / "0")
    assert changes.bases == ("0",) and 100 * 256 < changes.bytes < whole.bytes / 100
    assert paramd.save(pair, tmp_path / "2", base=tmp_path / "1").bytes == 0
    table.remove(KEYS[:10])
    removals = paramd.save(pair, tmp_path / "3", base=tmp_path / "2")
    assert removals.bases == ("0", "1") and removals.bytes < whole.bytes / 30
    paramd.restore(pair, tmp_path / "3")
    assert np.unique(table.export().values[:, 0], return_counts=True)[1].tolist() == [19_900, 90]
    # The shards no longer know what has changed since.
    assert paramd.save(pair, tmp_path / "4", base=tmp_path / "3").bases == ()


@pytest.mark.parametrize("seed", range(3))
def test_any_chain_of_increments_gives_the_state_that_was_saved(pair, tmp_path, seed):
    rng, tables, states = np.random.default_rng(seed), make_model(pair), {}
    train(tables, seed, steps=2, keys=8000, of=5000)
    for turn in range(20):
        for table in tables:
            match rng.integers(8):
                case 0:
                    table.remove(rng.integers(-5000, 5000, 300))
                case 1:
                    table.configure(max_age=int(rng.integers(2, 30)))
                case 2:
                    table.sweep()
                case 3 if turn % 7 == 6:
                    table.remove(table.export().keys)
                case _:
                    train([table], rng.integers(1 << 30), steps=1, of=5000)
        base = tmp_path / str(rng.choice([*states][-2:])) if states else None
        paramd.save(pair, tmp_path / str(turn), base=base)
        states[turn] = state_of(pair)
    assert max(len(info.bases) for info in paramd.list_saves(pair, tmp_path)) > 3
    for turn, state in states.items():
        assert_same_state(read_tables(tmp_path / str(turn)), state)
    for turn in (5, 12, 19):
        with cluster(3) as others:
            paramd.restore(others, tmp_path / str(turn))
            assert_same_state(state_of(others), states[turn])


@pytest.mark.parametrize("names", ["a", "ab"], ids=["in place", "by turns"])
def test_saving_over_a_base_keeps_just_the_files_that_are_needed(pair, tmp_path, names):
    table, base, most_files = paramd.EmbeddingTable(pair, "t", 64, **COUNTING), None, 0
    add_one(table, np.arange(5000))
    for turn in range(19):
        add_one(table, KEYS)
        location = tmp_path / names[turn % len(names)]
        paramd.save(pair, location, base=base)
        assert_same_bits(paramd.read_save(location).table("t"), table.contents())
        base, most_files = location, max(most_files, len([*tmp_path.glob("*/part-*")]))
    # A chain of 16 has been ended by a whole save. By turns, the other folder still needed that chain then.
    assert most_files == {"a": 32, "ab": 34}[names] and len([*tmp_path.glob("*/part-*")]) == 6


@pytest.mark.parametrize("parent", ["", "saves/"])
def test_overwriting_a_base_leaves_the_files_that_its_increments_need(tmp_path, monkeypatch, parent):
    monkeypatch.chdir(tmp_path)
    with cluster(2) as pair:
        table = paramd.EmbeddingTable(pair, "t", 64, **COUNTING)
        add_one(table, np.arange(5000))
        paramd.save(pair, parent + "monday")
        add_one(table, KEYS)
        assert paramd.save(pair, parent + "tuesday", base=parent + "monday").bases == ("monday",)
        tuesday = table.contents()
        (tmp_path / parent / "no save").mkdir()
        add_one(table, KEYS)
        paramd.save(pair, parent + "monday")
        paramd.restore(pair, parent + "tuesday")
        assert_same_bits(table.contents(), tuesday)

        shutil.rmtree(parent + "tuesday")
        paramd.save(pair, parent + "monday")
    assert len([*(tmp_path / parent).glob("monday/part-*")]) == 2


# ---- Listing and inspecting ----


def paramctl(clients, *arguments):
    command = [BUILD / "bin/paramctl", *arguments, "--target", ",".join(client.target for client in clients)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | {"LD_PRELOAD": ""})


def test_listing_and_inspecting(pair, tmp_path):
    assert paramd.list_saves(pair, tmp_path / "nothing") == []
    train(make_model(pair), 0)
    infos = [paramd.save(pair, tmp_path / name) for name in "cba"]
    (tmp_path / "other").mkdir()
    assert paramd.inspect_save(pair, tmp_path / "b") == paramd.read_save(tmp_path / "b").info == infos[1]
    assert {each.name: (each.dtype, each.shape) for each in infos[1].variables} == {
        name: (value.dtype, value.shape) for name, value in VARIABLES.items()
    }
    assert infos[0].bytes == sum(path.stat().st_size for path in tmp_path.glob("c/part-*"))
    next(tmp_path.glob("b/part-*")).unlink()
    with pytest.warns(UserWarning, match="/b cannot be restored: .* lacks its file part-"):
        assert paramd.list_saves(pair, tmp_path) == [infos[0], infos[2]]


def test_paramctl(pair, tmp_path):
    tables = make_model(pair)
    train(tables, 0)
    assert "rowwise_adagrad" in paramctl(pair, "save", tmp_path / "a").stdout
    saved = state_of(pair)
    train(tables, 1, steps=1)
    flags = ["--base", tmp_path / "a", "--table", "sgd", "--variable", "bias", "--json"]
    made = json.loads(paramctl(pair, "save", tmp_path / "b", *flags).stdout)
    assert (made["bases"], made["tables"][0]["step"], made["variables"][0]["shape"]) == (["a"], 6, [2, 3])
    assert json.loads(paramctl(pair, "inspect", tmp_path / "b", "--json").stdout) == made
    assert json.loads(paramctl(pair, "saves", tmp_path, "--json").stdout)["saves"][1] == made
    assert len(paramctl(pair, "saves", tmp_path).stdout.splitlines()) == 3
    assert paramctl(pair, "restore", tmp_path / "a").returncode == 0
    assert_same_state(state_of(pair), saved)
    refused = paramctl(pair, "restore", tmp_path / "c")
    assert refused.returncode == 1 and "there is no complete save" in refused.stderr


def test_the_fixture_of_format_1(tmp_path):
    shutil.copytree(Path(__file__).parent / "fixtures/saves_format1", tmp_path / "saves")
    expected, location = dict(np.load(tmp_path / "saves/expected.npz")), tmp_path / "saves/changes"
    assert paramd.read_save(location).info.bases == ("whole",)
    assert_equal(flatten(read_tables(location)), expected)
    with cluster(3) as clients:
        paramd.restore(clients, location)
        assert_equal(flatten(state_of(clients)), expected)
        assert_has_variables(clients[1])
        make_model(clients)  # The settings are the same.
