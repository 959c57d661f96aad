"""gRPC's health and reflection services, with schemas that reflection itself hands out."""

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, empty_pb2, message_factory, unknown_fields

from harness.native import GrpcClient
from harness.tasks import Daemon
from harness.worker import fails_with

BY_FILE, BY_SYMBOL, LIST_SERVICES = 3, 4, 7
FILES, SERVICES, ERROR = 4, 6, 7


def fields(data, number):
    return [
        f.data for f in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data)) if f.field_number == number
    ]


def reflect(channel, *questions, version="v1"):
    method = channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
    return list(method((bytes([number << 3 | 2, len(text)]) + text for number, text in questions), timeout=30))


def file_in(reply):
    return descriptor_pb2.FileDescriptorProto.FromString(fields(fields(reply, FILES)[0], 1)[0])


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection(daemon, version):
    questions = [
        (LIST_SERVICES, b""),
        (BY_SYMBOL, b"paramd.v1.Paramd.RunGraph"),
        (BY_FILE, b"tensorflow/graph.proto"),
        (BY_SYMBOL, b"paramd.v1.Absent"),
    ]
    listing, by_symbol, by_file, absent = reflect(GrpcClient(daemon.address).channel, *questions, version=version)
    services = {fields(service, 1)[0] for service in fields(fields(listing, SERVICES)[0], 1)}
    assert services == {
        b"paramd.v1.Paramd",
        b"paramd.v1.Monitor",
        b"paramd.v1.Leader",
        b"tensorflow.CoordinationService",
        b"tensorflow.ProfilerService",
        b"tensorflow.WorkerService",
        b"tensorflow.eager.EagerService",
        b"grpc.health.v1.Health",
    }
    assert (file_in(by_symbol).service[0].name, file_in(by_file).package) == ("Paramd", "tensorflow")
    assert fields(fields(absent, ERROR)[0], 1) == [grpc.StatusCode.NOT_FOUND.value[0]]


def test_health():
    with Daemon.alone() as daemon:
        channel, pool = GrpcClient(daemon.address).channel, descriptor_pool.DescriptorPool()
        pool.Add(file_in(reflect(channel, (BY_SYMBOL, b"grpc.health.v1.Health"))[0]))
        request, response = (
            message_factory.GetMessageClass(pool.FindMessageTypeByName(f"grpc.health.v1.HealthCheck{name}"))
            for name in ("Request", "Response")
        )
        check = channel.unary_unary("/grpc.health.v1.Health/Check", request.SerializeToString, response.FromString)
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch", request.SerializeToString, response.FromString)
        assert check(request()).status == check(request(service="paramd.v1.Paramd")).status == response.SERVING
        with fails_with("NOT_FOUND", "absent"):
            check(request(service="absent"))
        unknown, watching = watch(request(service="absent")), watch(request(), timeout=30)
        assert (next(unknown).status, next(watching).status) == (response.SERVICE_UNKNOWN, response.SERVING)
        unknown.cancel()
    assert [update.status for update in watching] == [response.NOT_SERVING]
