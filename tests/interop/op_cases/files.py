"""Reading files, and decoding what is in them."""

import base64
import gzip
import os
import tempfile
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, cases
from harness.graphs import tensor_proto

BOM = b"\xef\xbb\xbf"


def texts(*items):
    return np.array(items, object)


@cases("ReadFile")
def whole_files(op):
    contents = {"empty": b"", "a b é": BOM + b"1,2\r\n3,4\r\n", "utf16": "1\n".encode("utf-16"), "*": b"\0\xff\x1a"}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (contents | {"large": op.random.bytes(3_000_001)}).items():
            Path(folder, name).write_bytes(content)
            yield Case(f"{folder}/{name}")
        Path(folder, "link").symlink_to("utf16")
        Path(folder, "dangling").symlink_to("absent")
        for name in ("link", "dangling", "absent", "absent/a", "utf16/a", "", f"../{Path(folder).name}//./utf16"):
            yield Case(f"{folder}/{name}")
        yield Case(f"file://{folder}/utf16")
        yield Case(os.path.relpath(f"{folder}/utf16"))
        yield Case(texts(f"{folder}/utf16"))
        yield Case(f"unheard://{folder}/utf16")


@cases("MatchingFiles")
def patterns(op):
    names = ["part-0", "part-1", "part-10", ".hidden", "é b", "x[1]", "a/rows", "a/deep/rows", "b/rows", "b/other"]
    wanted = ["part-*", "part-?", "part-[!0]*", "*", "*/", "*/rows", "*/*/*", "?/deep/r*", "a/../p*0", "./p*", "é*"]
    wanted += ["x[1]", r"x\[1]", "x[", "none*", "absent/*", "part-0/*", "link/*", "**/rows"]
    wanted += ["part-0", "a", "a/", "a/..//b/rows", "absent", "part-0/a", "link"]
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).touch()
        Path(folder, "link").symlink_to("b")
        for pattern in wanted:
            yield Case(f"{folder}/{pattern}")
        Path(folder, "through a file").symlink_to("part-0/a")
        yield Case(texts(f"{folder}/part-1*", f"{folder}/p*", ""))
        yield Case(f"file://{folder}/part-*")
        yield Case(f"{os.path.relpath(folder)}/part-*")
        yield Case("Makefil?")
        yield Case(texts())
        yield Case(texts([f"{folder}/*"]))


@cases("DecodeRaw", "DecodePaddedRaw")
def raw_numbers(op):
    def case(strings, length, **attrs):
        return Case(strings, *[length] * (op.name == "DecodePaddedRaw"), **attrs)

    def as_bits(outputs):
        return {name: np.frombuffer(repr(a.shape).encode() + a.tobytes(), np.uint8) for name, a in outputs.items()}

    for dtype in op.types("out_type"):
        for little_endian in (True, False):
            attrs = {"out_type": dtype, "little_endian": little_endian, "essence": as_bits}
            rows = [row.tobytes() for row in op.values(dtype, (4, 3))]
            yield case(texts(rows[:2], rows[2:]), 3 * dtype.size, **attrs)
            yield case(texts(rows[0] * 2, rows[1][:-1], b""), 4 * dtype.size, **attrs)
            yield case(rows[0][:-1], 3 * dtype.size - 1, **attrs)
    for strings in (texts(), texts(b"", b""), texts([], []), op.random.bytes(1 << 20)):
        yield case(strings, 8, out_type=tf.int32)
    for length in (0, -4, np.int32([4])):
        yield case(b"abcd", length, out_type=tf.int32)


@cases("ParseTensor")
def serialised_tensors(op):
    for dtype in op.types("out_type"):
        for shape in SHAPES[:2] + SHAPES[5:6]:
            yield Case(texts(tensor_proto(op.values(dtype, shape)).SerializeToString()).reshape(()), out_type=dtype)
    whole = tensor_proto(np.float32([[1, 2], [3, 4]]))
    short, huge = type(whole)(), type(whole)()
    short.CopyFrom(whole)
    short.tensor_content = whole.tensor_content[:-4]
    huge.CopyFrom(whole)
    huge.tensor_shape.dim[0].size = -1
    protos = [short, huge, tf.make_tensor_proto(1.5, shape=[3, 2]), tensor_proto(np.int32([1])), type(whole)(dtype=21)]
    malformed = [b"", b"not a tensor", whole.SerializeToString()[:-1], BOM + whole.SerializeToString()]
    for serialised in [proto.SerializeToString() for proto in protos] + malformed:
        yield Case(texts(serialised).reshape(()), out_type=tf.float32)
    yield Case(texts(whole.SerializeToString()), out_type=tf.float32)


@cases("DecodeBase64")
def web_safe_base64(op):
    padded = [base64.urlsafe_b64encode(op.random.bytes(size)) for size in (0, 1, 2, 3, 4, 100_001)]
    yield Case(texts(padded, [text.rstrip(b"=") for text in padded]))
    yield Case(texts())
    for text in ("A", "AB=", "A===", "====", "AB=C", "AB==AB==", "ABCDE", "+/+/", "QUJD\n", "QUJD\r\n", "QUé", "__"):
        yield Case(text)


@cases("DecodeCompressed")
def compressed_bytes(op):
    contents = [b"", b"a", op.random.bytes(100_000), bytes(1 << 20), BOM + b"1,2\r\n" * 50]
    for kind, compress in (("GZIP", gzip.compress), ("ZLIB", zlib.compress), ("", bytes)):
        yield Case(texts(*map(compress, contents)), compression_type=kind)
        yield Case(texts([], []), compression_type=kind)
        packed = compress(contents[-1])
        wrong_checksum = packed[:-1] + bytes([packed[-1] ^ 1])
        damaged = [b"", packed[:1], packed[:-9], packed[:-1], wrong_checksum, packed + b"more", packed + bytes(8)]
        for odd in (*damaged, packed * 2, contents[-1], gzip.compress(b"a"), zlib.compress(b"a")):
            yield Case(texts(odd), compression_type=kind)
    for kind in ("gzip", "SNAPPY"):
        yield Case(texts(gzip.compress(b"a")), compression_type=kind)


@cases("DecodeCSV")
def csv_numbers(op):
    numbers = ["1", " -2 ", "+3", "1.5e3", "0x10", "nan", "-Inf", "1e60", "2147483648", "1 2", " ", '"4"', "1\r"]
    for dtype in (np.float32, np.int32):
        for number in (*numbers, "0." + "123456789" * 5, BOM + b"1", b"1\0"):
            yield Case(texts(number), (np.array([], dtype),))
    yield Case(texts("1e60,9223372036854775807", ","), (np.float64([0.1]), np.int64([-1])))


@cases("DecodeCSV")
def csv_records(op):
    defaults = (texts(b"none"), np.float32(7), np.int64([]))
    yield Case(texts(["a,1,2", ",,3"], ['"x,""y""\r\nz",.5,"4"', BOM + b"b,2,5"]), defaults)
    yield Case(texts(*[f"word{row},{row / 8},{row}" for row in range(5000)]), defaults)
    yield Case(texts(), defaults)
    for record in ("a,1,", "a,1", "a,1,2,3", "", "a,1,2\r", "\r\na,1,2", 'a,1,"2"\r'):
        yield Case(record, defaults)
    yield Case("NA\tNA\t1", defaults, field_delim="\t", na_value="NA")
    yield Case('"a 1 2', defaults, field_delim=" ", use_quote_delim=False)
    for delimiter in ("", ",,", "é"):
        yield Case("a,1,2", defaults, field_delim=delimiter)
    for columns in ([0, 2, 3], [0, 2], [0, 2, 2], [2, 0, 3], [-1, 2, 3], [0, 2, 9]):
        yield Case('a,b,1,2,"', defaults, select_cols=columns)
    for default in (np.float32([1, 2]), np.float32([[1]]), np.bool_([True])):
        yield Case("1", (default,))


@cases("DecodeCSV")
def random_csv_records(op):
    pieces = ["a", "a", ",", ",", '"', '""', '"a"', "\r", "\n"]
    for _ in range(60):
        record = "".join(op.random.choice(pieces, op.random.integers(1, 6)))
        count = min(record.count(",") + 1, 2)
        columns = [[], [], list(range(1, count + 1))][op.random.integers(3)]
        yield Case(record, (texts(b"none"),) * count, select_cols=columns, use_quote_delim=op.random.random() < 0.8)
