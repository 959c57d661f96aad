"""An exception for each of the status codes, which are gRPC's and TensorFlow's."""


class Error(Exception):
    """A call to paramd failed."""

    code = 2


class Cancelled(Error):
    code = 1


class InvalidArgument(Error, ValueError):
    code = 3


class DeadlineExceeded(Error, TimeoutError):
    """The call may have been applied."""

    code = 4


class NotFound(Error):
    code = 5


class AlreadyExists(Error):
    code = 6


class PermissionDenied(Error):
    code = 7


class ResourceExhausted(Error):
    code = 8


class FailedPrecondition(Error):
    code = 9


class Aborted(Error):
    code = 10


class OutOfRange(Error):
    code = 11


class Unimplemented(Error):
    code = 12


class Internal(Error):
    code = 13


class Unavailable(Error, ConnectionError):
    """The daemon cannot be reached, or the connection broke; the call may have been applied."""

    code = 14


class DataLoss(Error):
    code = 15


class Unauthenticated(Error):
    code = 16


BY_CODE: dict[int, type[Error]] = {kind.code: kind for kind in Error.__subclasses__()}


class ForkError(Error, RuntimeError):
    """paramd was used in a process that was forked after a client had been made."""

    code = 9
