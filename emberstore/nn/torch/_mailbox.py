"""Keeps a table's gathered gradients in step with what PyTorch does to `.grad`."""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from emberstore._base.record import Floats
from emberstore.nn._gradients import Gradient
from emberstore.nn._link import Link
from emberstore.nn._request import IdRequest
from emberstore.nn.torch._anchor import AnchorWatch
from emberstore.nn.torch._inputs import to_numpy

_MAILBOXES: "weakref.WeakValueDictionary[int, Mailbox]" = weakref.WeakValueDictionary()


class Mailbox:
    """The gradient state that a table's layers share. Get one from `Mailbox.of`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.watches: set[AnchorWatch] = set()  # of the layers whose gradients are waiting
        self._exposed: tuple[Tensor, Floats] | None = None  # what `grad` returned, and its source
        self._shown: Tensor | None = None  # the same tensor, which this keeps until the step

    @classmethod
    def of(cls, link: Link) -> "Mailbox":
        with link.lock:
            return _MAILBOXES.setdefault(id(link), cls(link))

    def deliver(
        self, watch: AnchorWatch, anchor: Tensor, request: IdRequest, grads: Tensor
    ) -> None:
        """Gather a gradient, once the backward pass is over and it is known who else holds it."""
        if _is_shared(grads):
            grads = grads.clone(memory_format=torch.contiguous_format)
        version, link = grads._version, self.link
        name = link.name

        def guard() -> None:
            if grads._version != version:
                raise RuntimeError(
                    f"a gradient for table {name!r} was changed in place between backward() and "
                    "step(). Call zero_grad(), and pass backward() a clone of that tensor"
                )

        with link.lock:
            link.gather(request, to_numpy(grads), guard)
            watch.start(anchor)
            self.watches.add(watch)

    def deliver_sums(
        self, sums: Gradient, wait: Callable[[], None], layers: list[tuple[AnchorWatch, Tensor]]
    ) -> None:
        """As `deliver`, for sums that are on their way from a device."""
        with self.link.lock:
            self.link.hold(sums, arrival=wait)
            for watch, anchor in layers:
                watch.start(anchor)
                self.watches.add(watch)

    def keep_watched(self, watch: AnchorWatch, anchor: Tensor) -> None:
        """A rank with no backward pass gets the others' mean, which `zero_grad` must reach too."""
        with self.link.lock:
            if not self.watches:
                if anchor.grad is None:
                    anchor.grad = torch.zeros_like(anchor)
                watch.start(anchor)
                self.watches.add(watch)

    def settle(self, stepping: bool = False) -> None:
        """Apply to the link any clearing of the anchors, and any change to what `grad` returned.

        An optimizer over `model.parameters()` has the anchors too. Its `step()` and then
        `zero_grad()`, just before the table's step, must not cost the table its gradients.
        """
        if not (self.watches or self._exposed):
            return
        with self.link.lock:
            if self._exposed:
                (tensor, array), self._exposed = self._exposed, None
                if tensor.data_ptr() != array.ctypes.data:
                    array[...] = to_numpy(tensor)
            for watch in self.watches:
                if watch.was_cleared() and not (stepping and watch.was_stepped()):
                    self.discard()
                    return

    def note_step(self) -> None:
        """Raise the anchors' versions before any optimizer steps, since a fused one would not."""
        if self.watches:
            with self.link.lock:
                self.settle(stepping=True)
                anchors = [watch.anchor for watch in self.watches if watch.anchor is not None]
                torch.autograd.graph.increment_version(anchors)

    def missed_rescaling(self) -> bool:
        """Whether the model's gradients were changed in place, and the table's were not."""
        with self.link.lock:
            for watch in self.watches:
                if watch.was_rescaled():
                    return self._shown is None or not self._shown._version
            return False

    def adopt(self, watches: Iterable[AnchorWatch]) -> None:
        """Discard gradients that only other models left, which this model's `zero_grad` misses."""
        with self.link.lock:
            if self.watches and self.watches.isdisjoint(watches):
                self.discard()

    def discard(self) -> None:
        self.link.discard()
        self.forget()

    def forget(self) -> None:
        """End the watches. Call it once the link's gradients are applied or discarded."""
        while self.watches:
            self.watches.pop().stop()
        self._exposed = self._shown = None

    def grad(self, device: torch.device) -> Tensor | None:
        """The gradient of each distinct id. What is done to it in place reaches the step."""
        with self.link.lock:
            exposed = self._exposed
            self.settle(stepping=True)
            total = self.link.averaged()
            if total is None or not total.values.size:
                return None
            if exposed is None or exposed[1] is not total.values:
                exposed = torch.from_numpy(total.values).to(device), total.values
            self._exposed, self._shown = exposed, exposed[0]
            return exposed[0]

    def replace_grad(self, grad: Tensor) -> None:
        with self.link.lock:
            present = self.grad(grad.device)
            if present is None or present.shape != grad.shape:
                raise ValueError(
                    f"the gradient of table {self.link.table.name!r} can be replaced only by None "
                    "or by a tensor of its present shape"
                )
            assert self._exposed
            self._exposed = grad, self._exposed[1]


def _before_any_step(*_: object) -> None:
    if not torch.compiler.is_compiling():  # A compiled step raises the versions by itself.
        for reference in _MAILBOXES.valuerefs():
            if mailbox := reference():
                mailbox.note_step()


register_optimizer_step_pre_hook(_before_any_step)


def _is_shared(grads: Tensor) -> bool:
    """Whether another tensor has its memory: autograd may have made a view of it some `.grad`."""
    storage = grads.untyped_storage()
    ours = 2 if grads._base is None else 3  # `storage`, `grads` and its base
    return bool(torch._C._storage_Use_Count(storage._cdata) > ours)
