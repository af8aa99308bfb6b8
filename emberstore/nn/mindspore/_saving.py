"""The table's token as a parameter, which is all that a checkpoint saves and loads."""

from typing import Any

import mindspore as ms

from emberstore.nn import _token
from emberstore.store.store import Table

_WORKAROUND = "leave out the keys that end in 'state_token'"


class TokenParameter(type(ms.Parameter(0.0))):  # type: ignore[misc]
    """`save_checkpoint` reads `data`, and `load_param_into_net` calls `set_data`."""

    def __new__(cls, table: Table) -> Any:
        parameter = ms.Parameter(ms.Tensor(_token.of(table)), "state_token", requires_grad=False)
        parameter.__class__ = cls  # Parameter.__new__ ignores the class that it is given.
        return parameter

    def __init__(self, table: Table) -> None:
        self._table = table

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, _value: bool) -> None:
        """A loop that unfreezes every parameter must not hand this one to an optimizer."""

    @property
    def data(self) -> Any:
        self.refresh()
        return self

    def refresh(self) -> None:
        self.assign_value(ms.Tensor(_token.of(self._table)))

    def set_data(self, data: ms.Tensor, slice_shape: bool = False) -> Any:
        _token.require(self._table, data.asnumpy(), _WORKAROUND)
        return self
