"""The optimizer that steps a model's tables."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from emberstore._base import checks
from emberstore.nn._link import MAX_GRADIENT_MEMORY, MAX_MICRO_BATCHES
from emberstore.nn._stepper import Stepper
from emberstore.nn.torch._layers import TableLayer
from emberstore.optim import Optimizer

Step = TypeVar("Step", bound=Callable[..., Any])


def _hooked_on_demand(step: Step) -> Step:
    """PyTorch's wrapper of a step takes 0.15 ms, so use it only for a profiler or for hooks."""
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        wanted = (
            torch.compiler.is_compiling()
            or torch.autograd.profiler._is_profiler_enabled
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_post_hooks
            or len(_global_optimizer_pre_hooks) > 1  # One is ours, and serves other optimizers.
        )
        return (hooked if wanted else step)(self, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]
    return cast(Step, choose)


class _TableParameter(Tensor):
    """A table in a parameter group. Its `grad` is worked out only if someone asks for it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    layer: TableLayer

    @property
    def grad(self) -> Tensor | None:
        mailbox, anchor = self.layer._mailbox, self.layer.anchor
        if (grad := mailbox.grad(anchor.device)) is not None:
            mailbox.keep_marked(anchor)
        return grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is None:
            self.layer._mailbox.link.discard()
            self.layer._mailbox.forget()
        else:
            self.layer._mailbox.replace_grad(grad)


class TableOptimizer(torch.optim.Optimizer):
    """Steps every table in a model, each by its own rule.

    There is a parameter group for each table, with its `name` and hyperparameters. A loop is
    warned when it goes beyond `max_micro_batches` without a step, and stopped once a table's
    gradients outgrow `max_gradient_memory`.
    """

    # This makes GradScaler call `step` after an overflow too, so that the skip counts as a step.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        max_micro_batches: int = MAX_MICRO_BATCHES,
        max_gradient_memory: str = MAX_GRADIENT_MEMORY,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module, not {checks.show(model)}; pass the model "
                "itself, not its parameters"
            )
        layers = [module for module in model.modules() if isinstance(module, TableLayer)]
        self._stepper = Stepper(
            [(layer._mailbox.link, layer.anchor.requires_grad) for layer in layers],
            max_micro_batches,
            max_gradient_memory,
        )
        self._layers = list({layer._mailbox: layer for layer in layers}.values())
        self._synced = [_hyperparameters(layer.table.optimizer) for layer in self._layers]
        groups = []
        for layer, values in zip(self._layers, self._synced, strict=True):
            layer._mailbox.adopt(each.anchor for each in layers)
            rows = torch.zeros(0).as_subclass(_TableParameter)
            rows.layer = layer
            groups.append({"params": [rows], "name": layer.table.name, **values})
        shared = {k: v for k, v in self._synced[0].items() if all(k in n for n in self._synced)}
        super().__init__(groups, shared)

    @_hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Give each table one update with the sum of its gradients, which uses them up.

        If a gradient is not finite it raises, and no table changes.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients that the tables have gathered."""
        self._stepper.zero_grad()
        self._forget()

    def clip_grad_norm_(
        self, max_norm: float, parameters: Iterable[Tensor] = (), norm_type: float = 2.0
    ) -> Tensor:
        """Clip the gradients of the tables and of `parameters` by their joint norm; return it."""
        every = self._with_tables(parameters)
        return torch.nn.utils.clip_grad_norm_(every, max_norm, norm_type)

    def clip_grad_value_(self, clip_value: float, parameters: Iterable[Tensor] = ()) -> None:
        """Clamp each id's summed gradient, and the gradients of `parameters`."""
        if every := [p for p in self._with_tables(parameters) if p.grad is not None]:
            torch.nn.utils.clip_grad_value_(every, clip_value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) == len(self._layers):
            raise TypeError(
                "a TableOptimizer steps only its model's tables; give other parameters to an "
                "optimizer from torch.optim"
            )
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = [group.get("name") for group in state_dict["param_groups"]]
        names = [layer.table.name for layer in self._layers]
        if saved != names:
            raise ValueError(f"the state is for the tables {saved}, but the model has {names}")
        super().load_state_dict(state_dict)
        self._synced = [{} for _ in self._layers]  # The next step then applies every loaded value.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        # GradScaler sets these two for the length of the call.
        overflowed, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        for layer in self._layers:
            layer._mailbox.settle(stepping=True)
        if overflowed:
            self._stepper.skip()
        else:
            with self._stepper.sharing_refusal():
                self._sync_hyperparameters()
                for link in self._stepper.links:
                    if scale is not None and (total := link.summed()):
                        total.values[...] /= float(scale)
            self._stepper.step()
        self._forget()

    def _sync_hyperparameters(self) -> None:
        """Copy changed hyperparameters from each group to its table, and the others back."""
        for i, (layer, group) in enumerate(zip(self._layers, self.param_groups, strict=True)):
            rule = layer.table.optimizer
            values = _hyperparameters(rule)
            for key in values if rule else ():
                if key in group and (value := _plain(group[key])) != self._synced[i].get(key):
                    setattr(rule, key, value)
                    values[key] = value
                elif key not in group or value != values[key]:
                    group[key] = values[key]
            self._synced[i] = values

    def _forget(self) -> None:
        for layer in self._layers:
            layer._mailbox.forget()

    def _with_tables(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        others = [parameters] if isinstance(parameters, Tensor) else parameters
        return [*(group["params"][0] for group in self.param_groups), *others]


def _hyperparameters(rule: Optimizer | None) -> dict[str, Any]:
    if rule is None:
        return {"lr": 0.0}  # A scheduler needs an lr in every group.
    return {key: value for key, value in vars(rule).items() if isinstance(value, float | tuple)}


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value
