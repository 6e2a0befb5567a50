"""The job's model: its tensors, which of them train, and the tree of calls in a forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules import module as hooks

from .clock import CLOCK

_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_MAX_NESTING = 4


def _tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)) and depth < _MAX_NESTING:
        named = [value.get("input_ids"), *value.values()] if isinstance(value, Mapping) else value
        for item in named:
            yield from _tensors_in(item, depth + 1)


def first_floats(value: Any) -> torch.Tensor | None:
    return next((one for one in _tensors_in(value) if one.is_floating_point() and not one.is_sparse), None)


def count_tokens(args: Any, kwargs: Any) -> int:
    """Token ids, or rows of features."""
    first = next(_tensors_in((args, kwargs)), None)
    if first is None or not first.dim() or not first.numel():
        return 0
    return first.numel() // first.shape[-1] if first.is_floating_point() else first.numel()


@dataclass
class _Call:
    module: Any
    has_gradients: bool
    children: list[_Call] = field(default_factory=list)
    ends_in_dropout: bool = False


class CallRecorder:
    """Sees every module's call until it is stopped. It runs in a warm-up step, so its cost is never timed."""

    def __init__(self, root: Any, *, is_training: bool) -> None:
        self._root, self._is_training = root, is_training
        self._names = {id(module): name for name, module in root.named_modules()}
        self._outermost: list[_Call] = []
        self._stack: list[_Call] = []
        self._repeated: set[int] = set()
        self._handles = [
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True),
        ]
        self._real_dropout = torch.nn.functional.dropout
        torch.nn.functional.dropout = self._dropout

    def _dropout(self, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        if self._stack and training and p > 0:
            self._stack[-1].ends_in_dropout = True
        return self._real_dropout(input, p, training, inplace)

    def stop(self) -> None:
        torch.nn.functional.dropout = self._real_dropout
        for handle in self._handles:
            handle.remove()

    def _enter(self, module: Any, args: Any) -> None:
        if id(module) not in self._names:
            return
        if CLOCK.phase == "backward":
            self._repeated.add(id(module))
            return
        if self._is_training and not torch.is_grad_enabled() and not self._root.training and not self._stack:
            return  # An evaluation is no part of the step.
        if self._stack:
            self._stack[-1].ends_in_dropout = False
        call = _Call(module, torch.is_grad_enabled())
        (self._stack[-1].children if self._stack else self._outermost).append(call)
        self._stack.append(call)

    def _leave(self, module: Any, args: Any, output: Any) -> None:
        if self._stack and self._stack[-1].module is module:
            self._stack.pop()

    def _is_checkpointed(self, call: _Call) -> bool:
        """transformers repeats a layer's `forward` and not its call, so only the modules within it show that."""
        if any(base.__name__ == "GradientCheckpointingLayer" for base in type(call.module).__mro__):
            return bool(call.module.gradient_checkpointing) or not self._repeated
        return id(call.module) in self._repeated

    def _is_reentrant(self, calls: list[_Call]) -> bool:
        """That kind of checkpointing runs its first forward pass without gradients."""
        return any(
            not call.has_gradients if id(call.module) in self._repeated else self._is_reentrant(call.children)
            for call in calls
        )

    def _describe(self, call: _Call, names: Mapping[int, str], is_within: bool) -> dict[str, Any]:
        """A leaf module fetches all that is within it, called or not. Any module fetches its external parameters."""
        module = call.module
        is_leaf, is_checkpointed = vars(module).get("_z3_leaf", False), not is_within and self._is_checkpointed(call)
        fetched = [*module.parameters(recurse=is_leaf), *vars(module).get("_external_params", {}).values()]
        children = [] if is_leaf else call.children
        return {
            "module": self._names[id(module)],
            "kind": type(module).__name__,
            "params": list(dict.fromkeys(names[id(param)] for param in fetched if id(param) in names)),
            "children": [self._describe(child, names, is_within or is_checkpointed) for child in children],
            "checkpointed": is_checkpointed,
            "hooks_repeated": not is_checkpointed or id(module) in self._repeated,
            "ends_in_dropout": call.ends_in_dropout,
        }

    def result(self) -> dict[str, Any]:
        names = {id(param): name for name, param in self._root.named_parameters()}
        with_gradients = [call for call in self._outermost if call.has_gradients or call.module is not self._root]
        calls = [
            self._describe(call, names, False) for call in (with_gradients if self._is_training else self._outermost)
        ]
        return {
            "forward": calls[0] if len(calls) == 1 else {"module": "", "children": calls} if calls else None,
            "gradient_checkpointing": bool(self._repeated),
            "reentrant_checkpointing": self._is_reentrant(with_gradients),
        }


def _from_hugging_face(root: Any) -> Any:
    """The outermost such model, which may be within an adapter's or Lightning's module."""
    return next((one for one in root.modules() if hasattr(type(one), "get_output_embeddings")), None)


def _shape(param: Any) -> list[int]:
    return list(getattr(param, "ds_shape", param.shape))


def _sizes(root: Any) -> dict[str, int]:
    model = _from_hugging_face(root)
    try:
        return {"hidden_size": int(model.config.get_text_config().hidden_size)}
    except (AttributeError, TypeError, ValueError, NotImplementedError):
        return {}


def describe_model(engine: Any, *, is_training: bool) -> dict[str, Any]:
    root = engine.module
    inner = _from_hugging_face(root)
    params = dict(root.named_parameters())
    names = {id(param): name for name, param in params.items()}
    # Only stage 3 keeps the model's own tensors in its groups.
    groups = [
        [names[id(param)] for param in group["params"] if id(param) in names]
        for group in getattr(engine.optimizer, "trainable_param_groups", ())
    ]
    trained = {name for group in groups for name in group} or {name for name in params if params[name].requires_grad}
    largest = max(params.values(), key=lambda param: getattr(param, "ds_numel", param.numel()), default=None)
    return {
        "name": type(root if inner is None else inner).__name__,
        "shapes": {name: _shape(param) for name, param in params.items()},
        "frozen": [name for name in params if name not in trained],
        "groups": groups,
        "inference": not is_training,
        "dtype": None if largest is None else _DTYPES.get(largest.dtype),
        **_sizes(root),
    }
