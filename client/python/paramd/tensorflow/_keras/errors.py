"""The error of the Keras layers."""

from paramd._errors import Unimplemented


class Unsupported(Unimplemented, RuntimeError):
    """The program asks for something that cannot give the same result with rows on the daemons."""

    ag_pass_through = True  # AutoGraph would raise an error of another class in its place.
