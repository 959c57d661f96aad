import os

import pytest

from harness.coverage import Coverage
from harness.oracle import Oracle
from harness.s3 import Bucket, Minio, Proxy
from harness.tasks import Daemon, Stock
from harness.worker import Worker
from op_credits import CREDITS


def pytest_configure(config):
    config.pluginmanager.register(Coverage(CREDITS))
    Stock.is_lean = True


# By default a daemon on two cores has one gRPC thread, which hides what goes wrong between several.
SUITES_WITH_16_THREADS = {
    "test_bench",
    "test_collectives",
    "test_eager_service",
    "test_native",
    "test_paramd_cluster",
    "test_queues",
    "test_star",
    "test_variables",
    "test_worker_service",
}


@pytest.fixture(scope="module", autouse=True)
def daemon_threads(request):
    """TEST_THREADS is the --threads of every daemon whose test names none. Whoever runs the tests may set it too."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.stem in SUITES_WITH_16_THREADS and "TEST_THREADS" not in os.environ:
            patch.setenv("TEST_THREADS", "16")
        yield


@pytest.fixture(scope="session")
def oracle():
    with Oracle() as shared:
        yield shared


@pytest.fixture
def stock(oracle):
    return oracle.connect()


@pytest.fixture(scope="module")
def daemon():
    """A paramd with two devices, for one test file."""
    with Daemon.alone("--devices", "2", "--threads", os.environ.get("TEST_THREADS", "4")) as task:
        yield task


@pytest.fixture(scope="module")
def worker(daemon):
    return Worker(daemon.address)


@pytest.fixture(scope="session")
def minio():
    with Minio() as server:
        yield server


@pytest.fixture
def bucket(minio):
    """A test must leave no multipart upload open in it."""
    made = Bucket(minio)
    yield made
    assert made.open_uploads() == []


@pytest.fixture
def proxy(minio):
    with Proxy(minio.address) as server:
        yield server
