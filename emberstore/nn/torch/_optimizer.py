"""The optimizer that steps a model's tables, and with them its dense weights."""

import functools
import logging
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from emberstore._base import checks, interrupts
from emberstore.nn import _callers
from emberstore.nn._link import MAX_GRADIENT_MEMORY, MAX_MICRO_BATCHES
from emberstore.nn._stepper import Stepper
from emberstore.nn.torch import _autograd, _state
from emberstore.nn.torch._groups import Group, TableGroup, TableParameter
from emberstore.nn.torch._layers import TableLayer

_DCP = "torch.distributed.checkpoint.state_dict"
_NESTED = "emberstore"  # the key under which a saved group may hold its entries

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


class TableOptimizer(torch.optim.Optimizer):
    """Steps every table in `model`, each by its own rule.

    `dense` is an optimizer from `torch.optim` over the model's other weights. This one then stands
    for both, in `step`, `zero_grad`, `state_dict`, a scheduler, a scaler and clipping. Its groups
    are those of `dense`, and then one for each table with its `name` and hyperparameters.

    A loop is warned when it goes beyond `max_micro_batches` without a step, and stopped once a
    table's gradients outgrow `max_gradient_memory`.

    With `overlap`, `step` returns while the tables' update goes on, beside the model's work on a
    GPU. Any call on those tables waits for it. If it is refused, the next such call raises.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        dense: torch.optim.Optimizer | None = None,
        max_micro_batches: int = MAX_MICRO_BATCHES,
        max_gradient_memory: str = MAX_GRADIENT_MEMORY,
        overlap: bool = False,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module, not {checks.show(model)}; pass the model "
                "itself, not its parameters"
            )
        self._dense = _checked_dense(dense)
        self._layers = [module for module in model.modules() if isinstance(module, TableLayer)]
        self._stepper = Stepper(
            [(layer._mailbox.link, layer.anchor.requires_grad) for layer in self._layers],
            max_micro_batches,
            max_gradient_memory,
            overlap,
        )
        last_layers = {layer._mailbox: layer for layer in self._layers}
        self._tables = [TableGroup(layer) for layer in last_layers.values()]
        for table in self._tables:
            table.mailbox.adopt(layer._watch for layer in self._layers)
        _state.guard(model)
        # This is a set since Lightning's wrapper runs these methods on an object of its own.
        self._happened: set[str] = set()
        # With this, GradScaler calls `step` after an overflow too, so that the skip counts as a
        # step. Lightning refuses to clip for such an optimizer.
        self._step_supports_amp_scaling = dense is None
        first, *others = (table.synced for table in self._tables)
        shared = {key: value for key, value in first.items() if all(key in n for n in others)}
        super().__init__([table.group for table in self._tables], shared)
        self._happened.add("made")
        if dense is not None:
            self._take_in(dense)

    @_hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Give each table one update with the sum of its gradients, and then step `dense`.

        The tables' gradients are used up. If one is not finite it raises, and nothing changes;
        with `overlap`, `dense` has stepped by the time that this is known.
        `closure` is called first, with gradients on, and its result is returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @_autograd.outside_compiler
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the tables' gradients. `set_to_none` is for those of `dense`."""
        for table in self._tables:
            table.mailbox.discard()
        if self._dense is not None:
            self._dense.zero_grad(set_to_none)
            for layer in self._layers:  # Clipping after an overflow leaves NaN there.
                layer._resting_anchor().grad = None

    @_autograd.outside_compiler
    def clip_grad_norm_(
        self, max_norm: float, parameters: Iterable[Tensor] = (), norm_type: float = 2.0
    ) -> Tensor:
        """Scale the gradients down so that their joint norm is `max_norm` at most; return the norm.

        It covers the tables, the weights of `dense` and any other `parameters`. `norm_type` is
        the p of the p-norm, and may be infinity.
        """
        kinds = self._with_gradients(parameters)
        if len(kinds) < 2 and not any(hasattr(kind[0], "device_mesh") for kind in kinds):
            return torch.nn.utils.clip_grad_norm_(kinds[0] if kinds else [], max_norm, norm_type)
        norms = [torch.nn.utils.get_total_norm([*_grads(kind)], norm_type) for kind in kinds]
        whole = [n.full_tensor() if hasattr(n, "full_tensor") else n for n in norms]
        norm = torch.nn.utils.get_total_norm(whole, norm_type)
        for kind in kinds:
            torch.nn.utils.clip_grads_with_norm_(kind, max_norm, norm)
        return norm

    @_autograd.outside_compiler
    def clip_grad_value_(self, clip_value: float, parameters: Iterable[Tensor] = ()) -> None:
        """Clamp gradients to within `clip_value` of zero.

        It covers each id's summed gradient, the weights of `dense` and any other `parameters`.
        """
        for kind in self._with_gradients(parameters):
            torch.nn.utils.clip_grad_value_(kind, clip_value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add `param_group`, a dict with "params" and their options, to `dense`."""
        if "made" not in self._happened:
            super().add_param_group(param_group)
        elif self._dense is None:
            raise TypeError(
                "this TableOptimizer steps only its model's tables; give other parameters to an "
                "optimizer from torch.optim, and pass that as dense="
            )
        else:
            self._dense.add_param_group(param_group)
            self._follow_dense()

    def state_dict(self) -> dict[str, Any]:
        """The groups, and the state of `dense`. That of the tables' rules is in their rows."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        self._follow_dense()
        inner = (
            {"state": {}, "param_groups": []} if self._dense is None else self._dense.state_dict()
        )
        of_dense, groups, numbers = iter(inner["param_groups"]), [], dict[Any, int]()
        # Given several optimizers, that package merges the groups which share a parameter's name.
        nest = self._dense is None and _callers.is_inside(_DCP)
        for group in self.param_groups:
            if _is_of_table(group):
                entries = {key: value for key, value in group.items() if key != "params"}
                saved = {**({_NESTED: entries} if nest else entries), "params": [object()]}
            else:
                saved = dict(next(of_dense))
            saved["params"] = [numbers.setdefault(key, len(numbers)) for key in saved["params"]]
            groups.append(saved)
        state = {numbers.get(key, key): value for key, value in inner["state"].items()}
        result = inner | {"state": state, "param_groups": groups}
        for after in self._optimizer_state_dict_post_hooks.values():
            result = after(self, result) or result
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take what `state_dict` gave. The rules get their numbers at the next step."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        self._follow_dense()
        groups = [group.get(_NESTED, group) for group in state_dict["param_groups"]]
        self._require_same_groups(groups)
        pairs = list(zip(self.param_groups, groups, strict=True))
        of_tables = [dict(saved) for group, saved in pairs if _is_of_table(group)]
        if self._dense is not None:
            of_dense = [saved for group, saved in pairs if not _is_of_table(group)]
            self._dense.load_state_dict(state_dict | {"param_groups": of_dense})
        for table, saved in zip(self._tables, of_tables, strict=True):
            table.take(saved)
            # Accelerate's wrapper begins by loading an optimizer's own state into it.
            table.starts_at_zero &= _callers.is_inside("accelerate.optimizer", "__init__")
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _require_same_groups(self, saved: list[Group]) -> None:
        names = [table.table.name for table in self._tables]
        if len(saved) != len(self.param_groups):
            raise ValueError(
                f"the state has {len(saved)} groups, named {[g.get('name') for g in saved]}, but "
                f"the model has {names}, and dense has {len(self.param_groups) - len(names)} more"
            )
        pairs = zip(self.param_groups, saved, strict=True)
        if (found := [s.get("name") for group, s in pairs if _is_of_table(group)]) != names:
            raise ValueError(f"the state is for the tables {found}, but the model has {names}")

    def _take_in(self, dense: torch.optim.Optimizer) -> None:
        self.defaults = dense.defaults
        for table in self._tables:
            # A scheduler that cycles the momentum of `dense` looks for it in every group.
            for key in {"betas", "momentum"} & dense.defaults.keys():
                table.group.setdefault(key, dense.defaults[key])
        self.param_groups[:0] = dense.param_groups
        self._follow_dense()
        method = weakref.WeakMethod(self._follow_dense)  # so that a dropped model frees its store

        def after_load(_: torch.optim.Optimizer) -> None:
            if follow := method():
                follow()

        dense.register_load_state_dict_post_hook(after_load)  # A load makes new groups.
        for layer in self._layers:
            if (anchor := layer._resting_anchor()).requires_grad:
                anchor.register_post_accumulate_grad_hook(layer._watch.excuse_change)  # type: ignore[no-untyped-call]

    def _follow_dense(self) -> None:
        """Share the present groups and state of `dense`, from which the anchors are taken out."""
        if (dense := self._dense) is None:
            return
        anchors = {id(layer._resting_anchor()) for layer in self._layers}
        for group in dense.param_groups:
            for i in reversed(range(len(group["params"]))):
                if id(group["params"][i]) in anchors:
                    dense.state.pop(group["params"].pop(i), None)
                    del group.get("param_names", [])[i : i + 1]
        present = iter(dense.param_groups)
        known = [group if _is_of_table(group) else next(present) for group in self.param_groups]
        self.param_groups[:] = [*known, *present]
        self.state = dense.state

    @_autograd.outside_compiler
    def _step(self) -> None:
        if self._dense is None:
            self._step_tables()
        else:
            with interrupts.whole_call():  # A signal's handler that saves must find both stepped.
                self._step_tables()
                self._dense.step()

    def _step_tables(self) -> None:
        # GradScaler sets these two for the length of the call.
        overflowed, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        waiting = False
        for table in self._tables:
            table.mailbox.settle(stepping=True)
            waiting = waiting or bool(table.mailbox.watches)
        if not waiting and _callers.is_inside(_DCP):
            return  # That package steps with rates of 0, only to make an optimizer's state.
        if overflowed:
            self._stepper.skip()
        else:
            try:
                for table in self._tables:
                    self._prepare(table, scale)
            except Exception:
                with self._stepper.sharing_errors():
                    raise
            self._stepper.step()
        for table in self._tables:
            table.mailbox.forget()

    def _prepare(self, table: TableGroup, scale: Tensor | None) -> None:
        table.sync()
        if table.starts_at_zero and table.mailbox.watches:
            table.warn_if_stuck()
        if scale is not None and (total := table.mailbox.link.summed()):
            total.values[...] /= float(scale)
        if "unclipped" not in self._happened and table.mailbox.missed_rescaling():
            self._happened.add("unclipped")
            message = (
                "the model's gradients were changed in place, as by clip_grad_norm_("
                f"model.parameters()), which does not reach table {table.table.name!r}. To clip "
                "them all, call the TableOptimizer's own clip_grad_norm_, or clip [p for group in "
                "optimizer.param_groups for p in group['params']]"
            )
            if self._dense is None:  # Beside a second optimizer, clipping only that may be meant.
                logging.getLogger("emberstore").warning(message)
            else:
                warnings.warn(message, stacklevel=2)

    def _with_gradients(self, parameters: Iterable[Tensor]) -> list[list[Tensor]]:
        """Each parameter once, with those that FSDP has sharded apart, as PyTorch needs them."""
        others = [parameters] if isinstance(parameters, Tensor) else parameters
        own = (parameter for group in self.param_groups for parameter in group["params"])
        kinds: dict[object, dict[int, Tensor]] = {}
        for each in (*own, *others):
            if each.grad is not None:
                kinds.setdefault(getattr(each, "device_mesh", None), {})[id(each)] = each
        return [list(kind.values()) for kind in kinds.values()]


def _checked_dense(dense: object) -> torch.optim.Optimizer | None:
    if dense is None:
        return None
    if not isinstance(dense, torch.optim.Optimizer) or isinstance(dense, TableOptimizer):
        raise TypeError(
            "dense must be an optimizer, such as torch.optim.Adam(model.parameters()), not "
            + checks.show(dense)
        )
    if isinstance(dense, torch.optim.LBFGS):
        raise TypeError("dense cannot be LBFGS, whose trial steps the tables could not follow")
    return dense


def _is_of_table(group: Group) -> bool:
    return any(isinstance(parameter, TableParameter) for parameter in group["params"][:1])


def _grads(parameters: list[Tensor]) -> Iterable[Tensor]:
    return (grad for parameter in parameters if (grad := parameter.grad) is not None)
