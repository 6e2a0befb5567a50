"""The job that a run of `profile` saw, as a model for every other command."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from nvmebench import stored
from nvmebench.errors import InputError
from nvmebench.zero.models.model import Call, Dtype, JobFlags, Model, Observed, Shapes, flag_words

KIND = "profile"
_PLAN, _BEST = "plan.json", "best.json"


@dataclass(frozen=True, kw_only=True)
class ProfiledModel:
    name: str
    shapes: Shapes
    frozen: tuple[str, ...] = ()
    groups: tuple[tuple[str, ...], ...] = ()
    forward: Call | None = None
    inference: bool = False
    gradient_checkpointing: bool = False
    reentrant_checkpointing: bool = False
    dtype: Dtype | None = None
    hidden_size: int = 0
    # Tokens, or rows, of one rank's largest micro-batch; 0 if unknown.
    tokens: int = 0

    def __post_init__(self) -> None:
        fetched = (name for call in (self.forward.walk() if self.forward else ()) for name in call.params)
        named = {*self.frozen, *(name for group in self.groups for name in group), *fetched}
        if not self.shapes or not named <= set(self.shapes) or any(n < 0 for s in self.shapes.values() for n in s):
            raise ValueError("its model lacks the shapes of some tensors")

    def as_model(self, observed: Observed) -> Model:
        return Model(
            self.name,
            self.shapes,
            forward=self.forward,
            frozen=frozenset(self.frozen),
            groups=self.groups,
            flags=JobFlags(
                inference=self.inference, gradient_checkpointing=self.gradient_checkpointing, dtype=self.dtype
            ),
            stated_hidden_size=self.hidden_size,
            from_transformers=bool(self.hidden_size),
            observed=observed,
            tokens=self.tokens if self.hidden_size else 0,
            reentrant=self.reentrant_checkpointing,
        )


@dataclass(frozen=True)
class _AnyPlan:
    kind: str


@dataclass(frozen=True)
class _ProfilePlan:
    model: ProfiledModel
    observed: Observed


def _plan_of(name: str) -> Path | None:
    """From a run folder, or one of its files."""
    folder = os.path.dirname(name) if os.path.basename(name) in (_PLAN, _BEST) else name
    is_run = all(os.path.isfile(os.path.join(folder, file)) for file in (_PLAN, "samples.jsonl"))
    return Path(folder, _PLAN) if is_run else None


def is_profile(name: str) -> bool:
    """Whether the name is that of a run, which then has to be a profile."""
    plan = _plan_of(name)
    if plan and (kind := stored.load(_AnyPlan, plan).kind) != KIND:
        raise InputError(f"{name} is a run of `{kind}`, which holds no model. Give a run of `nvmebench profile`.")
    return plan is not None


def read_profiled(name: str, flags: JobFlags) -> Model:
    """Flags may repeat what the profile saw, and only --dtype may differ from it."""
    plan = stored.load(_ProfilePlan, _plan_of(name) or Path(name))
    model = replace(plan.model.as_model(plan.observed), name=name)
    seen = model.flags
    contradicting = JobFlags(
        inference=flags.inference and not seen.inference,
        gradient_checkpointing=flags.gradient_checkpointing and not seen.gradient_checkpointing,
        lora_rank=None if model.frozen else flags.lora_rank,
    )
    if words := flag_words(contradicting):
        raise InputError(
            f"{' '.join(words)} contradicts {name}, which profiled a job without that. Leave it out, or profile the "
            "job as it will run."
        )
    return replace(model, flags=replace(seen, dtype=flags.dtype or seen.dtype))
