"""Following a DeepSpeed engine through its steps, and stopping the job after the last."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import environment, repairs
from ..patching import after_import, wrap
from . import configs, parent, ranks, saves, swapping, trackers, trials
from .clock import CLOCK, OTHER, summary
from .models import CallRecorder, count_tokens, describe_model, first_floats


def _has_optimizer(engine: Any) -> bool:
    return engine.optimizer is not None and type(engine.optimizer).__name__ not in (
        "DummyOptim",
        "DeepSpeedZeRoOffload",
    )


def _may_train_later(engine: Any) -> bool:
    """Whether an engine without an optimizer may only be evaluating before the job starts another, which trains."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    block = engine._config.zero_config.offload_optimizer
    return (block is not None and block.device != "none") or any(
        # accelerate makes a wrapper without groups of its own even for an engine that has no optimizer.
        (issubclass(type(each), torch.optim.Optimizer) and "param_groups" in vars(each))
        or (issubclass(type(each), trainer_class) and getattr(each, "train_dataset", None) is not None)
        for each in gc.get_objects()
    )


class Watch:
    """A step is an optimizer step with all its micro-batches, or a forward pass where there is no optimizer."""

    def __init__(self, engine: Any) -> None:
        settings = parent.settings()
        self.engine, self.is_training = engine, _has_optimizer(engine)
        self._warm_up_steps, self._wanted_steps = settings["warm_up_steps"], settings["steps"]
        self._steps: list[dict[str, Any]] = []
        self._counters = (0, 0)
        self._overflows = self._tokens = self._passes = self._passes_without_gradients = self._evaluations = 0
        # The clock's mark from before an evaluation, until the job trains again.
        self._before_evaluation: Any = None
        self._has_finished = False
        self._recorder: CallRecorder | None = None
        if engine.device.type == "cuda":
            CLOCK.synchronize = functools.partial(torch.cuda.synchronize, engine.device)
        trials.forget_outputs()
        parent.tell("started", trains=self.is_training)
        self._start_up_bytes = ranks.count_ram(0)["peak_ram_bytes"]
        CLOCK.end_step()

    def begin_evaluation(self) -> None:
        if self.is_training and not self._before_evaluation:
            self._before_evaluation = CLOCK.mark()

    def end_evaluation(self) -> None:
        """What lies between two passes of an evaluation is taken out with the second."""
        if self._before_evaluation:
            CLOCK.rewind(self._before_evaluation)

    def begin_pass(self, args: Any, kwargs: Any) -> None:
        if self._has_finished or (self.is_training and not torch.is_grad_enabled() and not self.engine.module.training):
            self._evaluations += len(self._steps) >= self._warm_up_steps
            self.begin_evaluation()
            parent.tell("evaluating")
            return
        self._before_evaluation = None
        self._tokens = max(self._tokens, count_tokens(args, kwargs))
        self._passes += 1
        if self.is_training and not torch.is_grad_enabled() and len(self._steps) >= self._warm_up_steps:
            self._passes_without_gradients += 1
        if self.is_training and not self._steps and self._passes & (self._passes - 1) == 0:
            parent.tell("passes", count=self._passes)

    def end_pass(self, output: Any) -> None:
        self.end_evaluation()
        if not self.is_training and not self._has_finished and output is not None:
            trials.record("outputs", first_floats(output))
            self.end_step()

    def begin_backward(self) -> None:
        self._before_evaluation = None

    def end_backward(self) -> None:
        if self._recorder:
            self._recorder.stop()

    def begin_update(self) -> None:
        """Loading a checkpoint moves these counters too."""
        self._counters, self._before_evaluation = (self.engine.global_steps, self.engine.skipped_steps), None

    def end_update(self) -> None:
        was_skipped = self.engine.skipped_steps > self._counters[1]  # A gradient was not finite.
        if was_skipped and not self.engine.fp16_enabled() and parent.settings()["trial"]:
            trials.record("losses", torch.tensor(float("nan")))  # The comparison of losses then gives the verdict.
            self.end_step()
        elif was_skipped:
            if not self.engine.fp16_enabled():
                parent.refuse(
                    f"The job diverges: its gradients were NaN or infinite in step {len(self._steps) + 1}, and the "
                    "optimizer was skipped. It does not use fp16, so check its data, weights and learning rate."
                )
            self._overflows += 1
            parent.tell("overflow", count=self._overflows)
            trials.forget_losses(self.engine.gradient_accumulation_steps())
            CLOCK.end_step()
        elif self.engine.global_steps > self._counters[0]:
            self.end_step()

    def end_step(self) -> None:
        self._steps.append(CLOCK.end_step())
        done = len(self._steps)
        self.end_backward()
        if done == 1:
            ranks.require_all_watched()
        if done < self._warm_up_steps:  # A short epoch's data loaders may be gone by the last step.
            ranks.count_ram(done)
        if done == self._warm_up_steps - 1:
            self._recorder = CallRecorder(self.engine.module, is_training=self.is_training)
        parent.tell("step", count=done)
        if self._wanted_steps and done == self._warm_up_steps + self._wanted_steps:
            self._finish()

    def _job(self) -> dict[str, Any]:
        assert self._recorder
        timed = sorted(self._steps[self._warm_up_steps :], key=lambda step: float(step["seconds"]))
        spans = timed[(len(timed) - 1) // 2]["spans"]
        return {
            "config": configs.resolved(self.engine),
            "model": {
                **describe_model(self.engine, is_training=self.is_training),
                **self._recorder.result(),
                "tokens": self._tokens,
            },
            "overflow_steps": self._overflows,
            "evaluation_passes": self._passes_without_gradients,
            "untimed_passes": self._evaluations,
            "engines": len(_engines),
            "is_repaired": repairs.is_enabled,
            "ram_limit_bytes": environment.ram_limit_bytes(),
            **trials.results(),
            "timeline": {name: [(round(a, 6), round(b, 6)) for a, b in found] for name, found in spans.items()},
        }

    def _finish(self) -> None:
        """A job that may yet train runs on. If it ends without that, these figures are its profile."""
        budget, self._has_finished = getattr(self.engine.optimizer, "budget", None), True
        gc.collect()  # Sooner or later the job does, which rewrites pages that its data loaders still share.
        try:
            record = {
                **ranks.count_ram(len(self._steps)),
                "least_ram_bytes": budget and max(self._start_up_bytes, budget.least_ram_bytes()),
                **ranks.describe_process(self.engine.device),
                "param_buffers_in_use": swapping.BUFFERS_IN_USE["param"],
                "optimizer_buffers_in_use": swapping.BUFFERS_IN_USE["optimizer"],
                "steps": [summary(step) for step in self._steps[self._warm_up_steps :]],
            }
            records = ranks.gather(record, "training" if self.is_training else "inference")
            steps = [record.pop("steps") for record in records]
            profile = {**self._job(), "processes": records, "steps": steps} if records else None
            if not self.is_training and not parent.settings()["only_infers"] and _may_train_later(self.engine):
                return parent.tell("inferred", profile=profile)
            parent.tell("finished", profile=profile)
        except Exception as error:  # The job must not catch this and train on.
            parent.refuse(f"The steps ran, but their figures could not be gathered ({type(error).__name__}: {error}).")
        parent.wait_to_be_stopped()


_watch: Watch | None = None
_engines: set[int] = set()


class _ForwardHooks:
    """On the engine's module and not on the engine, since `generate` calls the module itself."""

    def __init__(self, engine: Any) -> None:
        root = engine.module
        self._root_id = id(root)  # Trainer's engines for evaluation and for training have the same module.
        # An adapter's or a user's wrapper passes `generate` on without being called.
        generating = [one for one in root.modules() if one is not root and hasattr(type(one), "generate")]
        for module in (root, *generating):
            module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
            module.register_forward_hook(self._leave, always_call=True)

    def __deepcopy__(self, memo: Any) -> _ForwardHooks:
        return self

    def _is_watched(self) -> bool:
        return _watch is not None and id(_watch.engine.module) == self._root_id

    def _enter(self, module: Any, args: Any, kwargs: Any) -> None:
        if _watch and CLOCK.phase == OTHER and self._is_watched():
            _watch.begin_pass(args, kwargs)
        CLOCK.enter("forward")

    def _leave(self, module: Any, args: Any, output: Any) -> None:
        if CLOCK.leave() and _watch and self._is_watched():
            _watch.end_pass(output)


def _start_engine(real: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    """Of several engines, such as a policy and its reference, the first that trains marks the steps."""
    global _watch
    ranks.announce()
    trackers.turn_off()
    real(engine, *args, **kwargs)
    saves.start_training()
    _engines.add(id(engine))
    _ForwardHooks(engine)
    if _watch is None or (_has_optimizer(engine) and not _watch.is_training):
        if _watch:
            _watch.end_backward()
        _watch = Watch(engine)


def _backward(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if CLOCK.phase != "backward":
        trials.record("losses", first_floats((args, kwargs)))
    if _watch:
        _watch.begin_backward()
    CLOCK.enter("backward")
    try:
        return real(*args, **kwargs)
    finally:
        if CLOCK.leave() and _watch:
            _watch.end_backward()


def _update(real: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    watch = _watch if _watch and _watch.engine is engine and CLOCK.phase != "optimizer" else None
    if watch:
        watch.begin_update()
    CLOCK.enter("optimizer")
    try:
        result = real(engine, *args, **kwargs)
    finally:
        CLOCK.leave()
    if watch:
        watch.end_update()
    return result


def _evaluate(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Around its forward passes, Trainer also starts a data loader and computes metrics."""
    if _watch:
        _watch.begin_evaluation()
    try:
        return real(*args, **kwargs)
    finally:
        if _watch:
            _watch.end_evaluation()


def _watch_trainer(module: Any) -> None:
    for name in ("evaluate", "predict"):
        wrap(module.Trainer, name, _evaluate)


def _load_checkpoint(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """It returns no path if it finds nothing to load, and may raise if the config does not suit what it finds."""
    loaded = None
    try:
        loaded = real(*args, **kwargs)
    finally:
        if not loaded or loaded[0]:
            parent.tell("loaded")
    return loaded


def _start_kernel_inference(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    parent.refuse(
        "The job calls deepspeed.init_inference, which does not use ZeRO and offloads nothing, so there is nothing to "
        "profile. ZeRO-Inference starts with deepspeed.initialize and a stage 3 config."
    )


def _watch_engines(module: Any) -> None:
    engine = module.DeepSpeedEngine
    wrap(engine, "__init__", _start_engine)
    wrap(engine, "backward", _backward)
    wrap(torch.autograd, "backward", _backward)  # A job may call `loss.backward()` itself.
    wrap(engine, "step", _update)
    wrap(engine, "load_checkpoint", _load_checkpoint)
    wrap(engine, "_take_model_step", _update)  # The pipeline engine calls only this.


def install(deepspeed: Any) -> None:
    swapping.install()
    after_import("deepspeed.runtime.engine", _watch_engines)
    after_import("transformers.trainer", _watch_trainer, is_optional=True)
    wrap(deepspeed, "init_inference", _start_kernel_inference)
