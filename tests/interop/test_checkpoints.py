"""The format and the error codes of "SaveV2", "RestoreV2" and "MergeV2Checkpoints", against stock TensorFlow."""

import itertools
import shutil
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf

from harness.checkpoints import add_save, merge, restore, save
from harness.differential import SHAPES, Op
from harness.graphs import dtype_of
from harness.worker import fails_with

DATA = ".data-00000-of-00001"
FIXTURE = Path(__file__).parent / "fixtures" / "format1"
F = [tf.float32]
GRID = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(params=["paramd writes", "stock writes"])
def ends(request, worker, stock):
    """The task that writes, and the one that reads."""
    return (worker, stock) if request.param == "paramd writes" else (stock, worker)


def assert_same(actual, expected):
    assert [(a.dtype, a.shape) for a in actual] == [(e.dtype, e.shape) for e in expected]
    for a, e in zip(actual, expected):
        assert a.tolist() == e.tolist() if e.dtype == object else a.tobytes() == e.tobytes()


def spec_of(shape, box):
    extents = ("-" if s.start is None else f"{s.start},{s.stop - s.start}" for s in box)
    return " ".join([*map(str, shape), ":".join(extents)])


def cut(random, shape):
    """Boxes that tile the shape."""
    axes = []
    for size in shape:
        edges = sorted({0, size, *random.integers(size, size=random.integers(3)).tolist()})
        whole = len(edges) == 2 and random.random() < 0.5
        axes.append([slice(None)] if whole else [slice(*pair) for pair in itertools.pairwise(edges)])
    return list(itertools.product(*axes))


def listing(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def test_every_type_and_shape_is_exchanged(worker, stock, tmp_path):
    op = Op("SaveV2")
    types = [tf.as_dtype(number) for number in (*range(1, 11), 14, 17, 18, 19, 22, 23)]
    values = [op.values(dtype, shape) for dtype in types for shape in SHAPES]
    values += [op.special_values(dtype) for dtype in (tf.float16, tf.float32, tf.int64)]
    values += [np.arange(5).astype(t.as_numpy_dtype) for t in (tf.qint8, tf.quint8, tf.qint16, tf.quint16, tf.qint32)]
    values += [op.values(tf.float64, (700_001,)), np.array([b"\0\xff" * 400_000, b"", b"x" * 128] * 2, object)]
    values += [op.values(tf.string, (300_000,))]
    names = [f"layer/{index}" for index in range(len(values))]
    save(worker, tmp_path / "paramd", names, values)
    save(stock, tmp_path / "stock", names, values)
    assert (tmp_path / f"paramd{DATA}").read_bytes() == (tmp_path / f"stock{DATA}").read_bytes()
    for reader, prefix in ((stock, "paramd"), (worker, "stock")):
        assert_same(restore(reader, tmp_path / prefix, names, [*map(dtype_of, values)]), values)


def test_an_index_of_many_blocks_is_exchanged(ends, tmp_path):
    names = [f"{index % 7}/{index}/" + "n" * 700 for index in range(1200)]
    values = [np.array(index, np.int32) for index in range(len(names))]
    save(ends[0], tmp_path / "c", names, values)
    assert (tmp_path / "c.index").stat().st_size > 3 << 18
    assert_same(restore(ends[1], tmp_path / "c", names, [tf.int32] * len(names)), values)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (tf.float32, (50,)),
        (tf.int8, (9, 7)),
        (tf.complex128, (4, 5, 6)),
        (tf.bfloat16, (3, 1, 4, 2)),
        (tf.bool, (70, 3)),
        (tf.int64, (9000, 130)),
    ],
)
def test_any_partitioning_is_restored_from_any_other(ends, tmp_path, dtype, shape):
    op = Op("RestoreV2")
    for attempt in range(1 if np.prod(shape) > 10_000 else 6):
        whole, name = op.values(dtype, shape, -100, 100), b"odd\0\xffname"
        saved, wanted = cut(op.random, shape), cut(op.random, shape) + cut(op.random, shape)
        prefix = tmp_path / str(attempt)
        save(ends[0], prefix, [name] * len(saved), [whole[b] for b in saved], [spec_of(shape, b) for b in saved])
        specs = [spec_of(shape, box) for box in wanted] + [""]
        restored = restore(ends[1], prefix, [name] * len(specs), [dtype] * len(specs), specs)
        assert_same(restored, [whole[box] for box in wanted] + [whole])


@pytest.mark.parametrize("dtype", [tf.string, tf.uint64, tf.float16])
def test_types_that_stock_cannot_cut_are_repartitioned(worker, stock, tmp_path, dtype):
    whole = Op("RestoreV2").values(dtype, (6, 5))
    save(stock, tmp_path / "c", ["t", "t"], [whole[:, :2], whole[:, 2:]], ["6 5 -:0,2", "6 5 -:2,3"])
    assert_same(restore(worker, tmp_path / "c", ["t", "t"], [dtype] * 2, ["6 5 1,4:1,3", ""]), [whole[1:5, 1:4], whole])


def test_slice_keys_of_every_length_are_exchanged(ends, tmp_path):
    starts = sorted({2**bits + step for bits in range(63) for step in (-1, 0)})
    specs, values = [f"{2**63 - 1} {start},1" for start in starts], [np.int8([i]) for i in range(len(starts))]
    save(ends[0], tmp_path / "c", ["t"] * len(specs), values, specs)
    assert_same(restore(ends[1], tmp_path / "c", ["t"] * len(specs), [tf.int8] * len(specs), specs), values)


@pytest.mark.parametrize("delete_old_dirs", [True, False])
def test_merging_leaves_the_files_that_stock_does(worker, stock, tmp_path, delete_old_dirs):
    for name, merger, reader in (("paramd", worker, stock), ("stock", stock, worker)):
        home = tmp_path / name
        home.mkdir()
        parts = [home / "c_temp" / f"part-{index}" for index in range(4)]
        save(worker, parts[0], ["grid", "a"], [GRID[:1], GRID], ["4 3 0,1:-", ""])
        save(stock, parts[1], ["grid"], [GRID[1:3]], ["4 3 1,2:-"])
        save(worker, parts[3], ["z", "grid"], [GRID[0], GRID[3:]], ["", "4 3 3,1:0,3"])
        merge(merger, parts[:2], home / "c_temp" / "pair")
        inputs = [parts[2], home / "c_temp" / "pair", parts[3]]
        merge(merger, inputs, home / "c", delete_old_dirs=delete_old_dirs, allow_missing_files=True)
        assert_same(restore(reader, home / "c", ["grid", "a", "z"], F * 3), [GRID, GRID, GRID[0]])
    assert listing(tmp_path / "paramd") == listing(tmp_path / "stock")


def test_merging_keeps_entries_of_types_that_paramd_lacks(worker, tmp_path):
    items = tf.raw_ops.TensorListFromTensor(tensor=GRID, element_shape=[3])
    prefix = str(tmp_path / "part")
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=["list", "t"], shape_and_slices=["", ""], tensors=[items, GRID])
    merge(worker, [prefix], tmp_path / "c")
    assert_same(restore(worker, tmp_path / "c", ["t"], F), [GRID])
    (items,) = tf.raw_ops.RestoreV2(
        prefix=str(tmp_path / "c"), tensor_names=["list"], shape_and_slices=[""], dtypes=[tf.variant]
    )
    assert_same([tf.raw_ops.TensorListStack(input_handle=items, element_shape=[3], element_dtype=F[0]).numpy()], [GRID])


def test_a_checkpoint_is_merged_onto_itself(worker, tmp_path):
    save(worker, tmp_path / "c", ["t"], [GRID])
    merge(worker, [tmp_path / "c"], f"file://{tmp_path}/./c")
    assert listing(tmp_path) == [f"c{DATA}", "c.index"]
    assert_same(restore(worker, tmp_path / "c", ["t"], F), [GRID])


def test_a_checkpoint_from_an_earlier_build_is_restored(worker, stock):
    for task in (worker, stock):
        values = restore(task, FIXTURE, ["grid", "step", "words"], [tf.float32, tf.int64, tf.string])
        assert_same(values, [GRID, np.array(2**40), np.array([b"", b"alpha", b"b" * 200], object)])


def test_an_index_that_snappy_compressed_is_read_and_merged(worker, stock, tmp_path):
    names = [f"encoder/layer_{layer}/attention/kernel" for layer in range(12)]
    expected = [np.float32([layer, -layer]) for layer in range(12)]
    for suffix in (".index", DATA):
        shutil.copy(FIXTURE.with_name(f"snappy{suffix}"), tmp_path)
    for task in (worker, stock):
        assert_same(restore(task, tmp_path / "snappy", names, F * 12), expected)
    merge(worker, [tmp_path / "snappy"], tmp_path / "merged")
    assert_same(restore(stock, tmp_path / "merged", names, F * 12), expected)


def with_inputs(task, op, *inputs):
    graph = task.graph()
    graph.add(op, *map(graph.const, inputs), **{} if op == "MergeV2Checkpoints" else {"dtypes": F})
    task.run_once(graph)


def damaged(suffix, change):
    def attempt(task, home):
        path = home / f"c{suffix}"
        path.write_bytes(change(path.read_bytes()))
        restore(task, home / "c", ["t"], F)

    return attempt


def sliced(saved, wanted):
    def attempt(task, home):
        save(task, home / "s", ["t"] * len(saved), [GRID[:2]] * len(saved), saved)
        restore(task, home / "s", ["t"], F, [wanted])

    return attempt


def without(suffix, then):
    return lambda task, home: ((home / f"c{suffix}").unlink(), then(task, home))


BAD_SPECS = ["4", "4 3", "x 3 -:-", "4 3 -", "4 3 -:-:-", "4 3 0,5:-", "4 3 4,1:-", "4 3 0,0:-", "4 3 -1,2:-"]
BAD_SPECS += ["4 3 0:-", "4 3 0,1,2:-", "4  3 -:-", "4 3 -:- ", " -:-", "5 3 -:-", "12 -"]
# Each is given a task and a directory in which the checkpoint c has t = GRID.
MISTAKES = {
    **{f"save as {s!r}": lambda t, h, s=s: save(t, h / "d", ["t"], [GRID], [s]) for s in BAD_SPECS},
    **{f"restore as {s!r}": lambda t, h, s=s: restore(t, h / "c", ["t"], F, [s]) for s in BAD_SPECS},
    "a name twice": lambda t, h: save(t, h / "d", ["t", "t"], [GRID, GRID]),
    "a slice twice": lambda t, h: save(t, h / "d", ["t", "t"], [GRID[:2]] * 2, ["4 3 0,2:-"] * 2),
    "too few names": lambda t, h: save(t, h / "d", ["t"], [GRID, GRID]),
    "too few slices": lambda t, h: save(t, h / "d", ["t"], [GRID], []),
    "two prefixes": lambda t, h: with_inputs(t, "SaveV2", [f"{h}/d", f"{h}/e"], ["t"], [""], GRID),
    "scalar names": lambda t, h: with_inputs(t, "RestoreV2", f"{h}/c", "t", ""),
    "a file for a directory": lambda t, h: save(t, h / "c.index" / "d", ["t"], [GRID]),
    "a long name": lambda t, h: save(t, h / ("d" * 300), ["t"], [GRID]),
    "too many names": lambda t, h: restore(t, h / "c", ["t", "t"], F),
    "no checkpoint": lambda t, h: restore(t, h / "d", ["t"], F),
    "no directory": lambda t, h: restore(t, h / "e" / "d", ["t"], F),
    "no key": lambda t, h: restore(t, h / "c", ["u"], F),
    "another type": lambda t, h: restore(t, h / "c", ["t"], [tf.int32]),
    "no shard": without(DATA, lambda t, h: restore(t, h / "c", ["t"], F)),
    "a changed shard": damaged(DATA, lambda data: b"x" + data[1:]),
    "a short shard": damaged(DATA, lambda data: data[:-1]),
    "a changed index": damaged(".index", lambda data: data[:12] + b"x" + data[13:]),
    "a short index": damaged(".index", lambda data: data[:-1]),
    "an empty index": damaged(".index", lambda data: b""),
    "a gap": sliced(["5 3 0,2:-", "5 3 3,2:-"], "5 3 1,3:-"),
    "an overlap": sliced(["3 3 0,2:-", "3 3 1,2:-"], ""),
    "merge nothing": lambda t, h: merge(t, [], h / "d"),
    "merge a missing index": lambda t, h: merge(t, [h / "c", h / "e"], h / "d"),
    "merge only missing ones": lambda t, h: merge(t, [h / "e", h / "f"], h / "d", allow_missing_files=True),
    "merge a missing shard": without(DATA, lambda t, h: merge(t, [h / "c"], h / "d")),
    "merge twice": lambda t, h: merge(t, [h / "c", h / "c"], h / "d"),
    "merge a scalar": lambda t, h: with_inputs(t, "MergeV2Checkpoints", f"{h}/c", f"{h}/d"),
    "merge to a vector": lambda t, h: with_inputs(t, "MergeV2Checkpoints", [f"{h}/c"], [f"{h}/d"]),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_error_codes_are_tensorflows(worker, stock, tmp_path, mistake):
    codes = []
    for task, home in ((stock, tmp_path / "stock"), (worker, tmp_path / "paramd")):
        save(task, home / "c", ["t"], [GRID])
        with pytest.raises(grpc.RpcError) as caught:
            MISTAKES[mistake](task, home)
        codes.append(caught.value.code())
    assert codes[0] == codes[1], caught.value.details()


def test_input_that_stock_does_not_survive_is_refused(worker, tmp_path):
    for names, values, slices, fragment in (
        ([""], [GRID], [""], "name is empty"),
        (["t"], [GRID], ["-4 3 -:-"], "a size"),
        (["t"], [GRID], [f"{2**62} {2**62} 0,4:0,3"], "the slice"),
        (["t"], [GRID], ["1 " * 40 + "-"], "32 dimensions"),
        (["t", "t"], [GRID, GRID], ["8 3 0,4:-", "9 3 4,4:-"], "disagree"),
        (["t", "t"], [GRID, np.int32(GRID)], ["8 3 0,4:-", "8 3 4,4:-"], "disagree"),
        (["t", "t"], [GRID, GRID], ["", "8 3 4,4:-"], "twice"),
    ):
        with fails_with("INVALID_ARGUMENT", fragment):
            save(worker, tmp_path / "c", names, values, slices)
    graph = worker.graph()
    add_save(graph, tmp_path / "c", ["handle"], [graph.variable("v")], [tf.resource])
    with fails_with("UNIMPLEMENTED", "handles"):
        worker.run_once(graph)
    assert listing(tmp_path) == []


@pytest.mark.parametrize("scheme", ["gs", "hdfs"])
def test_other_remote_storage_must_be_mounted(worker, tmp_path, scheme):
    remote = f"{scheme}://bucket/c"
    for attempt in (
        lambda: save(worker, remote, ["t"], [GRID]),
        lambda: restore(worker, remote, ["t"], F),
        lambda: merge(worker, [remote], tmp_path / "c"),
        lambda: merge(worker, [tmp_path / "c"], remote),
    ):
        with fails_with("UNIMPLEMENTED", remote, "mount it"):
            attempt()
