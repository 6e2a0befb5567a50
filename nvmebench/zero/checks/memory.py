"""Whether a job fits a node's RAM and GPUs, and what to change if it does not."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product

from nvmebench.change import Change, Changes
from nvmebench.findings import Finding, errors_in
from nvmebench.units import counted, format_size
from nvmebench.zero.checks.findings import error, unless_unknown, warning
from nvmebench.zero.checks.resources import MEMORY_KEYS, as_guess, buffer_findings, if_known, persistence_findings
from nvmebench.zero.estimate import RAM_TOLERANCE, Estimate, Machine
from nvmebench.zero.fitting import with_room_for_a_batch
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER, PARAM, RUN_MARK
from nvmebench.zero.remedies import SAVING_AT_STAGE_3, Remedy, fit, in_words, placed_anew

# Stands for a directory in advice, where neither the config nor the machine names one.
_SOME_DIRECTORY = "DIR"
_GPU_UNSURE = "gpu-memory-unsure"
_LESS_ON_THE_GPU = "No offload setting is enough. Use more GPUs or larger ones, or a smaller model."


def gathering_findings(job: Job, machine: Machine) -> list[Finding]:
    """For a job whose steps fit. Whether it ever saves its model is up to its script."""
    estimate = Estimate(job, machine)
    peak_bytes = estimate.least_ram_bytes + estimate.gathering_bytes
    if not estimate.gathering_bytes or peak_bytes <= machine.ram_bytes:
        return []
    seen = (
        f"To save the model, rank 0 gathers all of it. Its node then needs about {format_size(peak_bytes)}; there are "
        f"{format_size(machine.ram_bytes)}."
    )
    fix = "Set it to false, launch the job under `nvmebench run`, and export its checkpoints with zero_to_fp32."
    return [warning(next(filter(job.switch, job.gathering_keys)), seen, fix, code="ram-unsure")]


def _building_findings(job: Job, machine: Machine) -> list[Finding]:
    """For a job whose steps fit. How it comes by its model is up to its script."""
    layout = job.layout
    needed = job.ranks * layout.model.parameters * layout.element_bytes
    if job.stage == 3 or layout.model.observed or needed * RAM_TOLERANCE <= machine.ram_bytes:
        return []
    seen = (
        f"Below stage 3, each rank has the whole model in RAM before it goes to the GPU: {format_size(needed)} for "
        f"{counted(job.ranks, 'rank')}, unless its files are only mapped; there are {format_size(machine.ram_bytes)}."
    )
    fix = "Load it from safetensors files in the precision that they have, or use stage 3."
    return [warning("RAM", seen, fix, code="ram-unsure")]


def _with_doubts(finding: Finding, job: Job, code: str) -> Finding:
    """No error rests on a feature whose memory is not worked out. `code` is that of the warning in its place."""
    if finding.severity != "error" or not job.unestimated_keys:
        return finding
    seen = f"{finding.seen} That leaves out what {' and '.join(job.unestimated_keys)} changes."
    return warning(finding.key, seen, "`nvmebench profile` measures the peak.", code=code)


def activations_in_words(estimate: Estimate) -> str:
    size = format_size(estimate.activation_bytes)
    if estimate.has_measured_activations:
        return f"by the profile they take {size}"
    return f"{estimate.tokens:,} tokens in a micro-batch (--tokens) would take about {size}"


def gpu_memory_findings(estimate: Estimate) -> Iterator[Finding]:
    total, left, parts = estimate.machine.gpu_bytes, estimate.gpu_left_bytes, estimate.memory.gpu_parts
    if not total or left is None or estimate.fits_gpu:
        return
    largest = max(parts, key=parts.__getitem__)
    seen = f"Without activations, each GPU holds an estimated {format_size(estimate.gpu_bytes)}, with "
    seen += f"{format_size(parts[largest])} of {largest}; it has {format_size(total)}."
    if estimate.gpu_bytes > total:
        yield Finding("error", "GPU", seen, _LESS_ON_THE_GPU, code="gpu-memory")
    else:
        seen += f" That leaves {format_size(left)} for activations, and {activations_in_words(estimate)}."
        may_checkpoint = estimate.job.trains and not estimate.job.flags.gradient_checkpointing
        fix = f"Use {'gradient checkpointing' if may_checkpoint else 'shorter sequences'}, or a smaller micro-batch."
        yield Finding("warning", "GPU", seen, f"`nvmebench profile` measures them. {fix}", code=_GPU_UNSURE)


def _without_nvme(job: Job, machine: Machine) -> Iterator[Finding]:
    """For a job that swaps although it has the RAM not to."""
    for blocks, pinned in product([job.swapping, [PARAM]] if job.swapping[1:] else [job.swapping], (True, False)):
        changes: Changes = {f"{block}.device": "cpu" for block in blocks}
        changes |= {} if pinned else {f"{block}.pin_memory": False for block in blocks}
        peak = Estimate(job.changed(changes), machine).least_ram_bytes
        now = Estimate(job, machine).least_ram_bytes
        if peak <= machine.with_margin().ram_bytes and (blocks == job.swapping or peak <= now):
            what = "This job needs" if blocks == job.swapping else "The parameters need"
            seen = f"{what} no NVMe: without it, the peak is about {format_size(peak)} of the "
            seen += f"{format_size(machine.ram_bytes)} of RAM, against {format_size(now)} with it."
            fix = f"Set {in_words(changes)}, which saves that I/O in every step."
            if risk := Gate.of(job).risk(job.changed(changes)):
                fix += f" That {risk}"
            yield Finding("note", f"{blocks[0]}.device", seen, fix, code="nvme-needless")
            return


class _MemoryCheck:
    """For a job with a layout. `gate` says which repairs an existing checkpoint allows."""

    def __init__(self, job: Job, machine: Machine, gate: Gate) -> None:
        self._job, self._machine, self._gate = job, machine, gate
        self._with_a_drive = replace(machine, nvme_path=machine.nvme_path or _SOME_DIRECTORY)

    @cached_property
    def _remedy(self) -> Remedy:
        machine = self._with_a_drive
        remedy = fit(self._job, machine, lambda job: not self._gate.obstacles(job))
        if remedy.cost_bytes <= machine.ram_bytes or not self._under_run:
            return remedy
        # The job would then need another launch line, which --fix cannot give it.
        leaner = fit(self._under_run, machine)
        leaner = replace(leaner, changes={**leaner.changes, RUN_MARK: True}, is_placed_anew=True)
        return min(remedy, leaner, key=lambda each: each.cost_bytes)

    @cached_property
    def _gpu_findings(self) -> list[Finding]:
        return list(gpu_memory_findings(Estimate(self._job, self._with_a_drive)))

    @cached_property
    def _gpu_remedy(self) -> Remedy | None:
        """For a job that is too large for the GPUs. That is worth mending even if the assumed batch then still is."""
        job, machine = self._job, self._with_a_drive
        if not errors_in(self._gpu_findings):
            return None
        return placed_anew(job, with_room_for_a_batch(job, machine), must_fit_gpu=True)

    @cached_property
    def _under_run(self) -> Job | None:
        """The job with nvmebench's swapper in place of DeepSpeed's, if it could have that."""
        job = replace(self._job, under_run=True)
        return job if job.layout.pieces and not self._job.uses_our_swapper and not self._gate.stock else None

    def _with_remedy(self, finding: Finding, remedy: Remedy) -> Finding:
        repair = None
        if remedy.cost_bytes == sys.maxsize:
            fix = finding.fix or "No offload setting fits both the GPUs and the drive. Use more nodes."
        elif remedy.cost_bytes > self._machine.ram_bytes:
            fix = f"Nothing fits: the leanest offload settings still take about {format_size(remedy.cost_bytes)}."
            fix += " Use more nodes or more RAM, or train fewer parameters."
        elif not remedy.changes:
            fix = "No offload setting saves more. `nvmebench profile` measures the peak."
        else:
            after = self._job.changed(remedy.changes)
            mark = {RUN_MARK: True} if after.uses_our_swapper and not after.requires_run else {}
            fix = f"Set {in_words(remedy.changes | mark)}. It then needs about {format_size(remedy.cost_bytes)}"
            on_gpu = format_size(Estimate(after, self._machine).gpu_bytes)
            fix += f" of RAM, and {on_gpu} on each GPU." if finding.key == "GPU" else "."
            if after.uses_our_swapper or RUN_MARK in remedy.changes:
                fix += " Its peak is higher, since `nvmebench run` fills spare RAM with the optimizer's states."
            if _SOME_DIRECTORY in remedy.changes.values():
                fix += f" {_SOME_DIRECTORY} is a directory on an NVMe drive."
            if risk := self._gate.if_resumed().risk(after):
                fix += f" That {risk}"
            if after.stage != self._job.stage and after.trains:
                fix += f" {SAVING_AT_STAGE_3}"
            if remedy.is_placed_anew:
                fix += " --fix does not change so much."
            else:
                fix += " So --fix does it only with --fresh." if risk else ""
                repair = None if self._gate.obstacles(after) else Change(remedy.changes)
        if self._under_run and finding.key == "RAM" and RUN_MARK not in remedy.changes:
            least_bytes = Estimate(self._under_run, self._machine).least_ram_bytes
            if least_bytes <= self._machine.with_margin().ram_bytes:
                fix += f" Under `nvmebench run` it fits as it is, and needs about {format_size(least_bytes)}."
        return if_known(replace(finding, fix=fix, repair=repair), self._job, MEMORY_KEYS)

    def _peak(self) -> Iterator[Finding]:
        job, ram = self._job, self._machine.ram_bytes
        estimate = Estimate(job, self._machine)
        peak, parts = estimate.least_ram_bytes, estimate.ram_parts
        if peak * RAM_TOLERANCE <= ram:
            return
        largest = max(parts, key=parts.__getitem__)
        seen = (
            f"The peak of {counted(job.ranks, 'rank')} is an estimated {format_size(peak)}, with "
            f"{format_size(parts[largest])} of {largest}; there are {format_size(ram)}."
        )
        finding = Finding("error", "RAM", seen, code="ram")
        if peak <= ram:
            finding = Finding("warning", "RAM", f"{seen} That is within the estimate's error.", code="ram-unsure")
        elif not self._machine.on_gpu:
            on_gpus = estimate.on_gpus().least_ram_bytes
            seen += " That is without a GPU, as none is visible here. With GPUs, which --gpu-memory plans for, "
            seen += f"it is about {format_size(on_gpus)}."
            finding = replace(finding, seen=seen)
            if on_gpus <= ram and (not job.offloads(PARAM) or (job.trains and not job.offloads(OPTIMIZER))):
                # The config leaves something on the GPU, so it is meant for another machine.
                yield warning("RAM", seen, "Give that flag, or run check where the job will run.", code="ram-unsure")
                return
        if self._gpu_remedy and self._gpu_remedy.cost_bytes <= ram:
            finding = if_known(replace(finding, fix="The changes for the GPU mend this too."), job, MEMORY_KEYS)
        else:
            finding = self._with_remedy(finding, self._remedy)
        finding = _with_doubts(finding, job, "ram-unsure")
        if not job.layout.model.exact:
            yield as_guess(finding, finding.fix)
        else:
            yield finding if peak > ram else replace(finding, repair=None)

    def _gpu(self) -> Iterator[Finding]:
        job, machine = self._job, self._with_a_drive
        for finding in self._gpu_findings:
            if self._gpu_remedy:
                finding = _with_doubts(self._with_remedy(finding, self._gpu_remedy), job, _GPU_UNSURE)
            elif (remedy := placed_anew(job, machine, must_fit_gpu=True)).cost_bytes <= machine.ram_bytes:
                finding = replace(
                    finding, fix=f"{finding.fix} Or offload more. {self._with_remedy(finding, remedy).fix}"
                )
            yield finding if job.layout.model.exact else as_guess(finding, finding.fix)

    def findings(self) -> list[Finding]:
        """No repair of the buffers takes the job beyond its RAM if another would fit."""
        job, machine, found = self._job, self._machine, buffer_findings(self._job)
        needed = {key: value for each in found if each.repair for key, value in each.repair.changes.items()}
        is_tight = needed and Estimate(job.changed(needed), machine).least_ram_bytes > machine.ram_bytes
        remedy = self._remedy if is_tight and job.layout.model.exact else None
        if remedy and remedy.cost_bytes <= machine.ram_bytes and not remedy.is_placed_anew:
            found = [self._with_remedy(each, remedy) if each.repair else each for each in found]
        found += [
            *self._gpu(),
            *(list(self._peak()) or gathering_findings(job, machine) or _building_findings(job, machine)),
        ]
        is_known = job.swapping and not any(map(job.is_unknown, MEMORY_KEYS)) and not job.unestimated_keys
        return [*found, *persistence_findings(job, machine), *(_without_nvme(job, machine) if is_known else ())]


def memory_findings(job: Job, machine: Machine, gate: Gate | None = None) -> list[Finding]:
    """On buffers and RAM together, since more buffers take more RAM."""
    if job.model:
        return _MemoryCheck(job, machine, gate or Gate.of(job)).findings()
    found, pools = buffer_findings(job), job.ranks * job.param_pool_bytes * (not job.aio.use_gds)
    if pools > machine.ram_bytes:
        seen = f"The parameter buffers of {counted(job.ranks, 'rank')} take {format_size(pools)}; there are "
        fix = "Lower offload_param.buffer_size: give --model for the least value."
        finding = error("RAM", f"{seen}{format_size(machine.ram_bytes)}.", fix, code="ram")
        found.append(unless_unknown(finding, job, MEMORY_KEYS))
    return found
