"""Whether the offload blocks put anything on NVMe and where, and the `aio` block.

DeepSpeed hands that block to its C++ operator without looking at it.
"""

import difflib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nvmebench.aio_setting import DEFAULTS
from nvmebench.config.editor import DictEditor
from nvmebench.config.keys import is_present, key_in, key_path
from nvmebench.config.placeholders import Placeholder
from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.units import counted
from nvmebench.zero import aio
from nvmebench.zero.checks.findings import YAML_SWITCHES, error, shown, unless_unknown, warning
from nvmebench.zero.job import Job
from nvmebench.zero.keys import OPTIMIZER, PARAM, STAGE, ZERO
from nvmebench.zero.paths import misread_path

_SWITCHES = ("single_submit", "overlap_events", "use_gds")


def _unknown_key(key: str, block: dict[str, Any]) -> Finding:
    guesses = [guess for guess in difflib.get_close_matches(str(key), DEFAULTS.as_dict(), 1) if guess not in block]
    fix = f"Rename it to {guesses[0]}." if guesses else "Remove it."
    return warning(key_in("aio", key), "DeepSpeed ignores this key.", fix, code="aio-unknown-key")


def _value_findings(text: DictEditor, name: str, value: Any) -> Iterator[Finding]:
    key = f"aio.{name}"
    is_word = text.is_yaml and str(text.literal(key_path(key))).lower() in YAML_SWITCHES
    if is_word or isinstance(value, Placeholder):
        return
    if name in _SWITCHES and (value is None or isinstance(value, int | float)):  # pybind11 takes their truth.
        if value not in (True, False):
            seen = f"DeepSpeed takes {shown(value)} for {shown(bool(value))}."
            yield warning(key, seen, f"Write {shown(bool(value))}, if that is meant.", code="aio-value")
        return
    try:
        meant = aio.parse_value(name, value)
    except InputError as refusal:
        default = getattr(DEFAULTS, name, DEFAULTS.intra_op_parallelism)
        repair = {key: default} if value in ("auto", None) else None
        seen = f"Nothing fills in {shown(value)} inside aio." if repair else str(refusal)
        yield error(key, seen, f"DeepSpeed's default is {shown(default)}.", repair, code="aio-value")
        return
    fix, repair = f"Write {shown(meant)}.", {key: meant}
    if isinstance(value, str) and name == "use_gds":
        yield error(key, f"DeepSpeed takes any text for true, also {shown(value)}.", fix, repair, code="aio-value")
    elif isinstance(value, str | float):
        yield error(key, f"{value!r} ends training with a TypeError at start-up.", fix, repair, code="aio-value")
    elif text.is_spelled_as_float(key_path(key)):
        seen = "Hugging Face's loader reads this as a float, which DeepSpeed refuses."
        yield warning(key, seen, fix, repair, code="aio-float")


def _cannot_run(job: Job, fault: str) -> Finding:
    """Each fault is mended by the default of one key or, where several are out of range, by all of theirs."""
    keys = ("block_size", "queue_depth", aio.THREADS)
    sufficient = [key for key in keys if not replace(job.aio, **{key: getattr(DEFAULTS, key)}).fault()]
    changed = sufficient[:1] or [key for key in keys if getattr(job.aio, key) != getattr(DEFAULTS, key)]
    names = {aio.THREADS: aio.threads_key(job.version)}
    values = " and ".join(f"aio.{names.get(key, key)} to {getattr(DEFAULTS, key)}" for key in changed)
    seen, fix = f"DeepSpeed cannot run {job.aio}: {fault}.", f"Set {values}, or apply the result of `nvmebench sweep`."
    found = error("aio", seen, fix, code="aio-cannot-run")
    return unless_unknown(found, job, [STAGE, *job.placeholders("aio")])


def aio_findings(job: Job, text: DictEditor) -> Iterator[Finding]:
    rewrite = None
    if not job.placeholders("aio") and not job.placeholders(aio.NESTED):
        rewrite = aio.aio_changes(job.config, aio.own_values(job.config, job.version), job.version)
    if is_present(job.config, aio.NESTED):
        seen = "DeepSpeed rejects aio in here."
        yield error(aio.NESTED, seen, "Move it to the top level.", rewrite, code="aio-misplaced")
    block = job.get("aio")
    if not isinstance(block, dict):
        return
    read = aio.threads_key(job.version)
    ignored = [key for key in (aio.PRINTED_THREADS, aio.OLD_THREADS, aio.THREADS) if key != read]
    for key in ignored:
        if key in block and (read not in block or key == aio.PRINTED_THREADS):
            threads = block[read] if job.is_unknown(f"aio.{read}") else job.aio.intra_op_parallelism
            seen = f"DeepSpeed {job.version} ignores this key and uses {counted(threads, 'thread')}."
            fix = "Remove it." if read in block else f"Write it as {read}."
            if job.swaps(OPTIMIZER) and read not in block:
                fix += " That can abort a resume from an existing checkpoint of NVMe optimizer states."
            yield warning(f"aio.{key}", seen, fix, rewrite, code="aio-threads-ignored")
    for key, value in block.items():
        # use_gds is acted on as the config is read, and the rest only once something swaps.
        is_used = key not in ignored and (job.swapping or key == "use_gds")
        for finding in _value_findings(text, key, value) if key in aio.KNOWN_KEYS else [_unknown_key(key, block)]:
            yield finding if is_used else replace(finding, severity="warning")
    fault = job.aio.fault()
    if fault and job.swapping:
        yield _cannot_run(job, fault)


def _path_findings(job: Job, block: str, known_path: str | None) -> Iterator[Finding]:
    key = f"{block}.nvme_path"
    misread = misread_path(job.get(key))
    if misread and (job.swaps(block) or misread.code == "path-list"):
        yield replace(misread, key=key)
    elif job.swaps(block) and not job.nvme_path(block) and not job.is_unknown(key):
        path = job.nvme_path(PARAM) or job.nvme_path(OPTIMIZER) or known_path
        is_usable = path and not isinstance(path, Placeholder) and not misread_path(path)
        fix = f"Set it to {shown(path)}." if is_usable else "Set it to a directory on the NVMe drive."
        finding = error(key, "NVMe offload needs a path.", fix, {key: path} if is_usable else None, code="path-missing")
        yield unless_unknown(finding, job, [STAGE])


def offload_findings(job: Job, known_path: str | None) -> Iterator[Finding]:
    for block in (PARAM, OPTIMIZER):
        yield from _path_findings(job, block, known_path)
    if job.stage != 3 and any(map(job.asks_for_nvme, (PARAM, OPTIMIZER))):
        seen = f"Only stage 3 swaps to NVMe. At stage {job.stage} nothing does, and aio has no effect yet."
        yield warning(STAGE, seen, "Set the stage to 3.", code="stage-not-3")
    elif not any(map(job.may_swap, (PARAM, OPTIMIZER))):
        if job.get("aio"):
            seen = "Nothing is offloaded to NVMe, so aio has no effect yet."
            fix = "If the job does not fit in RAM, use `nvmebench apply BEST CONFIG --offload optimizer,param`"
            fix += "." if job.stage == 3 else " after setting the stage to 3."
            yield warning(ZERO, seen, fix, code="no-nvme-offload")
        else:
            yield Finding("note", ZERO, "Nothing is offloaded to NVMe.", code="no-nvme-offload")
