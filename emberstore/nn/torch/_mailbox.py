"""Keeps a table's gathered gradients in step with what PyTorch does to `.grad`.

Each layer has one parameter, its anchor: a single number that nothing reads. Autograd calls the
layer back because of it, `requires_grad_(False)` freezes the layer through it, and a backward pass
leaves a mark in its gradient. When the mark has gone, someone has called `zero_grad`.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from emberstore._base.record import Floats
from emberstore.nn._link import Link
from emberstore.nn._request import IdRequest
from emberstore.nn.torch._inputs import to_numpy

# The mark is too small to change a norm. It underflows to -0.0, while `zero_()` writes +0.0.
_MARK = -(2.0**-60)

_MAILBOXES: "weakref.WeakValueDictionary[int, Mailbox]" = weakref.WeakValueDictionary()


class Mailbox:
    """The gradient state that a table's layers share. Get one from `Mailbox.of`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._marked: dict[Tensor, int] = {}  # anchors, each with its version when it was marked
        self._exposed: tuple[Tensor, Floats] | None = None  # what `grad` returned, and its source

    @classmethod
    def of(cls, link: Link) -> "Mailbox":
        with link.lock:
            return _MAILBOXES.setdefault(id(link), cls(link))

    def mark_for(self, anchor: Tensor) -> Tensor:
        """The gradient to return for an anchor, in a backward pass that will call `deliver`."""
        self.settle()
        if anchor.grad is not None and _cleared(anchor):
            anchor.grad.fill_(_MARK)
        return torch.full_like(anchor, _MARK)

    def deliver(self, anchor: Tensor, request: IdRequest, grads: Tensor) -> None:
        """Gather a gradient, once the backward pass is over and it is known who else holds it."""
        if _is_shared(grads):
            grads = grads.clone(memory_format=torch.contiguous_format)
        version, name = grads._version, self.link.table.name

        def guard() -> None:
            if grads._version != version:
                raise RuntimeError(
                    f"a gradient for table {name!r} was changed in place between backward() and "
                    "step(). Call zero_grad(), and pass backward() a clone of that tensor"
                )

        with self.link.lock:
            self.link.gather(request, to_numpy(grads), guard)
            # The mark is gone if a hook has stepped and cleared the anchor during this pass.
            self._marked[anchor] = -1 if _cleared(anchor) else anchor._version

    def keep_marked(self, anchor: Tensor) -> None:
        """A rank with no backward pass gets the others' mean, which `zero_grad` must reach too."""
        with self.link.lock:
            if not self._marked:
                if anchor.grad is None:
                    anchor.grad = torch.empty_like(anchor)
                anchor.grad.fill_(_MARK)
                self._marked[anchor] = anchor._version

    def settle(self, *, stepping: bool = False) -> None:
        """Apply to the link any clearing of the anchors, and any change to what `grad` returned.

        An optimizer over `model.parameters()` has the anchors too. Its `step()` and then
        `zero_grad()`, just before the table's step, must not cost the table its gradients.
        """
        with self.link.lock:
            if self._exposed:
                (tensor, array), self._exposed = self._exposed, None
                if tensor.data_ptr() != array.ctypes.data:
                    array[...] = to_numpy(tensor)
            for anchor, version in self._marked.items():
                if _cleared(anchor) and not (stepping and anchor._version != version):
                    self.link.discard()
                    self.forget()
                    return

    def note_step(self) -> None:
        """Raise the anchors' versions before any optimizer steps, since a fused one would not."""
        if self._marked:
            with self.link.lock:
                self.settle(stepping=True)
                torch.autograd.graph.increment_version(self._marked)

    def adopt(self, anchors: Iterable[Tensor]) -> None:
        """Discard gradients that only other models left, which this model's `zero_grad` misses."""
        with self.link.lock:
            if self._marked and self._marked.keys().isdisjoint(anchors):
                self.link.discard()
                self.forget()

    def forget(self) -> None:
        """Forget the marks. Call it once the link's gradients are applied or discarded."""
        self._marked, self._exposed = {}, None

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
            self._exposed = exposed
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


def _cleared(anchor: Tensor) -> bool:
    return anchor.grad is None or repr(anchor.grad.item()) == "0.0"


def _is_shared(grads: Tensor) -> bool:
    """Whether another tensor has its memory: autograd may have made a view of it some `.grad`."""
    storage = grads.untyped_storage()
    ours = 2 if grads._base is None else 3  # `storage`, `grads` and its base
    return bool(torch._C._storage_Use_Count(storage._cdata) > ours)
