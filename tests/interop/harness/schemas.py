"""TensorFlow's wire schemas, read from the descriptors inside its libraries: it ships no .proto for its services."""

import functools
import importlib.util
import mmap
import re
from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FILE_FIELD_TAGS = (0x0A, 0x12, 0x1A, 0x22, 0x2A, 0x32, 0x3A, 0x42, 0x50, 0x62)
_VARINT_TAG = 0x50


def _varint(data, at):
    value = shift = 0
    while True:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return value, at


def _embedded_files(library):
    with open(library, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    for hit in re.finditer(rb"\.proto\x12", data):
        name = re.search(rb"(?s)\n(.)((?:tensorflow|xla|tsl)/[a-z_0-9/]+)\Z", data[hit.start() - 120 : hit.start()])
        if not name or name[1][0] != len(name[2]) + len(".proto"):
            continue
        start = end = hit.start() - len(name[0])
        tag = 0
        while data[end] in _FILE_FIELD_TAGS and data[end] >= tag:
            tag = data[end]
            length, end = _varint(data, end + 1)
            end += 0 if tag == _VARINT_TAG else length
        yield descriptor_pb2.FileDescriptorProto.FromString(data[start:end])


@functools.cache
def _pool():
    root = Path(importlib.util.find_spec("tensorflow").origin).parent
    libraries = ("libtensorflow_framework.so.2", "libtensorflow_cc.so.2")
    files = {f.name: f for library in libraries for f in _embedded_files(root / library)}
    pool = descriptor_pool.DescriptorPool()

    @functools.cache
    def add(name):
        if name.startswith("google/"):
            module = importlib.import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
            pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
            return
        for dependency in files[name].dependency:
            add(dependency)
        pool.Add(files[name])

    for name in files:
        if re.search(r"/(worker|master|eager_service|\w+_service|transport_options|tensor_bundle|xplane)\.proto", name):
            add(name)
    return pool


@functools.cache
def message(name):
    """The class of a message, by its full name."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))
