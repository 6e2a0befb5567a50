"""Reading BEST: the `aio` values that a run, a file of the user's or ds_nvme_tune recommends."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.commands.best import JobBest, read_best
from nvmebench.config.document import parse_text
from nvmebench.config.launchers.found import is_deepspeed_config, is_result
from nvmebench.config.spans import is_strict_json
from nvmebench.drive.best import Best
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.files import read_text
from nvmebench.findings import Finding
from nvmebench.runtime.environment import RAM
from nvmebench.units import few_of
from nvmebench.zero.aio import KNOWN_KEYS, meant_values
from nvmebench.zero.keys import TUNED_BLOCKS, WITHOUT_TIMER

# What a terminal, a batch system or a paste puts before each line: an indent, and labels such as srun's `0: `,
# pdsh's `node1: `, torchrun's `[rank0]:` and a log's `[time]`.
_LABELS = re.compile(r"(?m)^(?:[ \t>]*(?:\[[^\]\r\n]*\]:?|[\w.-]+:(?=\s)|\d{4}-\d\d-\d\d[T ][\d:.,+Z-]+))*[ \t>]*")
_UNCOMPARED = ("losses-not-finite", "losses-unrepeatable")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PRINTED = re.compile(r'(?m)^\{\s*"aio"\s*:\s*\{[^{}]*\}\s*\}')


@dataclass(frozen=True)
class Recommendation:
    """`values` has only the keys that were given. `best` is None for a bare `{"aio": ...}`."""

    values: dict[str, Any]
    best: Best | None = None

    @property
    def setting(self) -> Setting:
        return replace(DEFAULTS, **self.values)

    @property
    def objection(self) -> Finding | None:
        """Why nothing of this result may be used: the drive lost data, or the job's losses could not be compared."""
        best = self.best
        if best and best.disqualified:
            seen = f"In that run, data came back wrong from the drive, with {few_of(best.disqualified)}."
            return Finding(
                "error", "aio", seen, "Check the drive and the kernel log, and measure again.", code="wrong-data"
            )
        return next((found for found in (best.findings if best else ()) if found.code in _UNCOMPARED), None)


def _printed_block(text: str, path: Path) -> str | None:
    """The last `{"aio": ...}` among other output. Under srun, the lines of several tasks may be mixed."""
    text = "\n".join(_COLOUR.sub("", text).splitlines())
    tasks = set(re.findall(r'(?m)^[ \t]*(\d+): +"aio"', text))
    if len(tasks) > 1:
        raise InputError(
            f"{path} holds the results of {len(tasks)} tasks. Keep one task's lines, as with "
            f"`grep '^ *{min(tasks)}:'`, and give those."
        )
    if tasks:
        text = "\n".join(re.findall(rf"(?m)^[ \t]*{min(tasks)}:.*", text))
    blocks = _PRINTED.findall(_LABELS.sub("", text))
    if not blocks and "Best performance (GB/sec)" in text:
        raise InputError(
            f'{path} is what ds_nvme_tune printed, but its {{"aio": ...}} is cut off or broken up. Give all of it.'
        )
    return blocks[-1] if blocks else None


def read_recommendation(path: Path, *, for_speeds: bool = False) -> Recommendation:
    """From best.json, a run folder, a bare `{"aio": ...}`, or everything that ds_nvme_tune printed."""
    path = path / "best.json" if path.is_dir() else path
    text = read_text(path).text
    printed = None if is_strict_json(text) else _printed_block(text, path)
    data = parse_text(printed, path, "hjson").data if printed else parse_text(text, path).data
    return recommendation_in(data if isinstance(data, dict) else {}, str(path), for_speeds=for_speeds)


def read_drive_result(path: Path) -> Recommendation:
    """Where values are wanted that suit the drive, whatever the job."""
    recommended = read_recommendation(path)
    if isinstance(recommended.best, JobBest):
        raise InputError(f"{path} comes from `optimize`, so its values suit only that job. Give a sweep's best.json.")
    if recommended.objection:
        raise NvmebenchError(f"{path} recommends nothing. {recommended.objection}")
    return recommended


def recommendation_in(data: dict[str, Any], path: str, *, for_speeds: bool = False) -> Recommendation:
    """From what such a file holds. `path` names it in messages."""
    if data.get("kind") == "recheck" and not for_speeds:
        raise InputError(
            f"{path} comes from `nvmebench recheck`, which compares no settings. Give a sweep's best.json."
        )
    if is_result(data) and "kind" in data and data.get("aio") is None:
        raise InputError(
            f"{path} comes from `nvmebench {data['kind']}`, and holds no `aio` values. Its report says how to use "
            "that result; for `aio` values, run `nvmebench sweep`."
        )
    if is_deepspeed_config({key: value for key, value in data.items() if key != "aio"}):
        raise InputError(
            f"{path} is a DeepSpeed config, not a result. Are the arguments swapped? "
            "The order is `nvmebench apply BEST CONFIG`."
        )
    try:
        values = meant_values(data.get("aio"), strict=True)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    unknown = set(data["aio"]) - set(KNOWN_KEYS) if values and "schema" not in data else set()
    if unknown:
        raise InputError(f"{path}: aio has no key {min(unknown)!r}. Use {', '.join(DEFAULTS.as_dict())}.")
    best = read_best({**data, "aio": values}, path) if "schema" in data else None
    if not values:
        raise InputError(f'{path} holds no `aio` values. Give a best.json, or a file with {{"aio": {{...}}}}.')
    kept = best.keeping_layout if isinstance(best, JobBest) else None
    names = [*(best.env if best else ()), *(kept.env if kept else ())]
    if not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in names):
        raise InputError(f"{path} is damaged: env holds something that is no variable name. Measure again.")
    if isinstance(best, JobBest):
        if best.cpus and not re.fullmatch(r"\d{1,6}(,\d{1,6})*", best.cpus, re.ASCII):
            raise InputError(f"{path} is damaged: cpus is no list of CPU numbers, such as 0,1,2. Measure again.")
        if not re.fullmatch(r"[1-9]\d{0,18}", best.env.get(RAM, "1"), re.ASCII):
            raise InputError(f"{path} is damaged: {RAM} is no number of bytes. Measure again.")
        keys = [*best.changes, *(best.keeping_layout.changes if best.keeping_layout else ())]
        tuned = tuple(f"{block}." for block in TUNED_BLOCKS)
        if other := [key for key in keys if not key.startswith(tuned) and key not in WITHOUT_TIMER]:
            raise InputError(f"{path} is damaged: `optimize` never changes {other[0]!r}. Measure again.")
    recommendation = Recommendation(values, best)
    fault = recommendation.setting.fault()
    if fault:
        raise InputError(f"DeepSpeed cannot run the values in {path}: {fault}. Correct them, or measure again.")
    return recommendation
