"""What ties a stand-in parameter to its table, and all that this process keeps about them between calls."""

import collections
import itertools
import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch

from paramd._embedding import EmbeddingTable
from paramd._errors import Unimplemented
from paramd._keys import Floats
from paramd.torch._gradient import Gradient
from paramd.torch._requests import Part

if TYPE_CHECKING:
    from paramd.torch._prefetch import Prefetch
    from paramd.torch._replicas import Replicas
    from paramd.torch._watch import Watch


class Unsupported(Unimplemented, RuntimeError):
    """The program asks for something that cannot give the same result with rows on the daemons."""


def drop_tokens(stand_in: torch.Tensor) -> None:
    """Clears the gradient that autograd itself keeps for a stand-in."""
    with torch._C.DisableTorchFunctionSubclass():
        vars(torch._C.TensorBase)["grad"].__set__(stand_in, None)


class TableUse:
    """What all of this process's links to one table have in common."""

    def __init__(self) -> None:
        self.links: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()  # oldest first
        self.updates = 0  # by optimizers
        self.loads = 0  # by load_state_dict and from_pretrained
        # So that one state dict moves a shared table only once: where it was last saved, and what it last loaded.
        self.last_saved: tuple[weakref.ref[Any] | None, str] = None, ""
        self.last_loaded: tuple[object, object] = None, None

    def all_links(self) -> list["Link"]:
        with _uses_lock:
            return list(self.links.values())


_uses: weakref.WeakValueDictionary[int, TableUse] = weakref.WeakValueDictionary()  # by the table's id
_uses_lock = threading.Lock()
_link_numbers = itertools.count()


class Link:
    """Its stand-in owns it. Nothing here leads back to the stand-in, so a copied table is freed with its module."""

    def __init__(self, table: EmbeddingTable) -> None:
        self.table = table
        self.stand_in: weakref.ref[torch.Tensor]
        # Zeros with the stand-in's shape, type and device. They are all that autograd itself sees of the gradient.
        self.token: torch.Tensor
        self.nans: torch.Tensor  # the same in NaN, for GradTensor
        self.dtype = torch.float32
        self.device: torch.device | None = None  # None for the CPU
        self.has_tokens = False  # whether autograd may have a gradient for the stand-in

        self.gradient: Gradient | None = None
        self.captured: list[Part] | None = None  # takes the gradient instead, during torch.autograd.grad
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # that hold the stand-in
        self.base_rates: dict[str, float] = {}  # by the class of each optimizer that has stepped; see _rates
        self.had_unheld_gradient = False  # A backward pass gave it one while no optimizer held it.
        self.local_state: tuple[Floats, int] | None = None  # a local optimizer's state and step, yet to be imported
        self.has_loaded_state = False  # The last load brought the state of a rule that had taken steps.
        self.replicas: weakref.ref[Replicas] | None = None

        self.prefetches: collections.deque[Prefetch] = collections.deque()
        self.watches: list[Watch] = []

        with _uses_lock:
            self.use = _uses.setdefault(table.id, TableUse())
            self.use.links[next(_link_numbers)] = self

    def needs_gradient(self) -> bool:
        stand_in = self.stand_in()
        with torch._C.DisableTorchFunctionSubclass():  # This spares it the stand-in's own dispatch, which is slow.
            return stand_in is not None and stand_in.requires_grad

    def live_replicas(self) -> "Replicas | None":
        return None if self.replicas is None else self.replicas()

    def ensure_gradient(self) -> Gradient:
        if self.gradient is None:
            self.gradient = Gradient(self.table)
        return self.gradient

    def drop_gradient(self) -> None:
        """The tokens go too, since they are what the guards of compiled code look at."""
        self.gradient = None
        if self.has_tokens and (stand_in := self.stand_in()) is not None:
            self.has_tokens = False
            drop_tokens(stand_in)

    def first_of_tied(self) -> "Link":
        """Modules on one table that train together are like modules with tied weights: they have one gradient.

        The oldest of them keeps it, so that its norm is right and the table takes one step.
        """
        if len(self.use.links) == 1:
            return self
        links = self.use.all_links()
        return next(link for link in links if link is self or (self._trains_with(link) and link.needs_gradient()))

    def _trains_with(self, other: "Link") -> bool:
        if self.live_replicas() or other.live_replicas():
            return self.live_replicas() is other.live_replicas() and bool(self.optimizers) == bool(other.optimizers)
        return bool(self.optimizers) and self.optimizers == other.optimizers
