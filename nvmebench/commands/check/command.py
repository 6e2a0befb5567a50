"""`check`: will this config run here, and what will it cost?"""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from nvmebench.arguments import StrPath, argument, optional, parse_flag, parse_input, parse_name, parse_words
from nvmebench.commands.check.estimates import estimate
from nvmebench.commands.check.repairing import Repaired, repair
from nvmebench.commands.check.verdict import CheckResult as CheckResult
from nvmebench.commands.check.wear import with_drive_life
from nvmebench.commands.recommendation import read_recommendation
from nvmebench.config.editor import DictEditor, Editor
from nvmebench.config.launchers.found import Launch, Options
from nvmebench.config.launchers.locate import Config, config_in_dict, open_config
from nvmebench.config.saving import save_edit
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.files import STDIN
from nvmebench.findings import Finding, errors_in
from nvmebench.host.limits import ram_bytes
from nvmebench.runs.best import Best
from nvmebench.units import counted, parse_count, parse_size
from nvmebench.zero.aio import target_version
from nvmebench.zero.buffers import Node, job_advice
from nvmebench.zero.capacity import capacity_findings
from nvmebench.zero.checkpoints import checkpoint_findings, trainer_save_findings
from nvmebench.zero.codes import CHECK_CODES
from nvmebench.zero.facts import INFERENCE_ASSUMED, Facts, gather_facts
from nvmebench.zero.gate import Gate, may_have_frozen
from nvmebench.zero.job import OPTIMIZER, PARAM, ZERO, Job
from nvmebench.zero.layout import Layout
from nvmebench.zero.models.flags import job_flags
from nvmebench.zero.rules import config_problems
from nvmebench.zero.schema import accepted_keys
from nvmebench.zero.unknowns import READ_KEYS
from nvmebench.zero.validation.batch import batch_problems
from nvmebench.zero.validation.problem import Problem

# The findings that leave open whether the job runs.
_DOUBTS = {
    "model-guessed": "the model's shapes are a guess",
    "param-buffer-count-unsure": "the parameter buffers may run out",
    "ram-unsure": "it may not fit into RAM",
    "sector-size-unsure": "some sizes fail on the drive's sectors",
    INFERENCE_ASSUMED: "it was only checked as inference",
}


def _mismatches(job: Job, best: Best, ranks: int) -> list[Finding]:
    fix = "Measure this job with `nvmebench sweep DIR --config CONFIG --model MODEL --ranks N`."
    differences = []
    if best.ranks != ranks:
        differences.append(f"The run measured {counted(best.ranks, 'rank')}, and this job has {ranks}.")
    measured = {part.get("name") for part in best.workload.get("traffic", ())}
    needed = {"parameters"} if job.swaps(PARAM) else set()
    needed |= {"states"} if job.swaps(OPTIMIZER) else set()
    if needed and needed != measured - {"gradients"}:
        name = best.workload.get("name", "unknown")
        differences.append(
            f"The run measured the `{name}` workload, and this job swaps {' and '.join(sorted(needed))}."
        )
    if best.aio != job.aio and not job.placeholders("aio"):
        differences.append(f"The run's speeds are those of {best.aio}, and this config has {job.aio}.")
    return [Finding("warning", "--best", seen, fix, code="best-mismatch") for seen in differences]


def _offload_is_known(job: Job) -> bool:
    return not any(job.is_unknown(*block, "device") for block in (PARAM, OPTIMIZER))


def _not_checked(job: Job, layout: Layout | None, best: Best | None, *, on_gpu: bool) -> list[str]:
    blocks = [((), job.config), *((path, job.get(*path)) for path in ((ZERO,), PARAM, OPTIMIZER, ("aio",)))]
    automatic = [str(key) for _, block in blocks if isinstance(block, dict) for key in block if block[key] == "auto"]
    unknown = [f"{'.'.join(path)} ({job.get(*path)})" for key in READ_KEYS for path in job.placeholders(key)]
    assumed = "; the estimates assume stage 3 and DeepSpeed's defaults for them"
    if not layout or not _offload_is_known(job):
        assumed = ""
    script = "RAM that the script takes for data" + ("" if on_gpu else " and activations") + ", or without zero.Init"
    missing = [flag for flag, given in (("--model", layout), ("--best with both speeds", best)) if not given]
    items = [
        ("memory, swap space and I/O: what is offloaded is not known until run time", not _offload_is_known(job)),
        ("buffer sizes, swap space and most of the RAM: give --model", job.swapping and not layout),
        ("the model's real shapes: a typical decoder's were assumed", layout and not layout.model.exact),
        (f"{script}: `nvmebench profile` measures the real job", layout and not layout.model.observed),
        (f"I/O time and wear: give {', and '.join(missing)}", job.swapping and missing),
        (f"values that the launcher fills in: {', '.join(automatic)}", automatic),
        (f"values that are filled in later: {', '.join(unknown)}{assumed}", unknown),
        ("the keys under zero_optimization: DeepSpeed is not installed here", not accepted_keys((ZERO,))),
        ("GPU memory, other nodes, and the arguments of the optimizer and the scheduler", True),
        ("the compiler and libaio: run `nvmebench doctor`", True),
    ]
    return [text for text, applies in items if applies]


def _editor(opened: Config, *, fix: bool) -> DictEditor:
    content, path = opened.content, opened.file.path
    if fix and path is STDIN:
        raise InputError("--fix needs a file to write to, and the config came from standard input. Give the file.")
    if not isinstance(content, Options):
        return Editor(content.document, content.prefix)
    if fix:
        raise InputError(
            f"--fix cannot edit {path}, which {content.why}. It is unchanged. Write a complete DeepSpeed config with "
            "`nvmebench apply BEST CONFIG --output ds_config.json`, and fix that."
        )
    return DictEditor(content.data)


def _as_advised(finding: Finding, opened: Config | None) -> Finding:
    """A launcher's own options have no intra_op_parallelism."""
    if opened and isinstance(opened.content, Options) and finding.key == "aio.thread_count":
        remedy = "`nvmebench apply BEST CONFIG --output ds_config.json` writes one."
        return replace(finding, fix=f"{finding.fix} That needs a config file: {remedy}")
    return finding


def _parse_codes(value: object) -> tuple[str, ...]:
    codes = tuple(code for word in parse_words(value) for code in parse_words(word))
    for code in codes:
        if code not in CHECK_CODES:
            close = "".join(f" Did you mean {guess}?" for guess in difflib.get_close_matches(code, CHECK_CODES, 1))
            raise InputError(f"{code!r} is not a finding's code.{close} `check --json` shows each finding's.")
    return codes


def _layout(job: Job, facts: Facts) -> Layout | None:
    return Layout(job, facts.model, (facts.ranks or 1) * facts.nodes) if facts.model and job.stage == 3 else None


def _doubts(job: Job, facts: Facts, findings: list[Finding], ignored: list[Finding]) -> list[str]:
    codes = {finding.code for finding in (*findings, *ignored)}
    may_swap = any(map(job.may_swap, (PARAM, OPTIMIZER)))
    doubts = [
        *((doubt, code in codes) for code, doubt in _DOUBTS.items()),
        ("buffers and RAM need --model", may_swap and not facts.model),
        ("RAM is estimated only for stage 3", facts.model and job.stage != 3),
        ("some values are filled in later", any(map(job.placeholders, READ_KEYS))),
        ("errors were ignored", errors_in(ignored)),
    ]
    return [doubt for doubt, applies in doubts if applies]


def check_config(
    config: StrPath | Mapping[str, Any],
    *,
    model: StrPath | None = None,
    ranks: int | None = None,
    nodes: int = 1,
    best: StrPath | None = None,
    fix: bool = False,
    inference: bool = False,
    training: bool = False,
    gradient_checkpointing: bool = False,
    lora: int | None = None,
    dtype: str | None = None,
    ram: int | str | None = None,
    fresh: bool = False,
    ignore: Collection[str] = (),
    strict: bool = False,
    stock: bool = False,
) -> CheckResult:
    """`config` is a file or a dict. A dict is never changed: `fix` repairs a copy.

    `ranks` and `ram` are those of each node. Without `ranks`, ranks and nodes are those of a profile or a launcher's
    file, and otherwise the ranks are the visible GPUs.
    """
    path = None if isinstance(config, Mapping) else argument("CONFIG", config, parse_input)
    best, model = optional("--best", best, parse_input), optional("--model", model, parse_name)
    ranks, nodes = optional("--ranks", ranks, parse_count), argument("--nodes", nodes, parse_count)
    fix, fresh = argument("--fix", fix, parse_flag), argument("--fresh", fresh, parse_flag)
    if (stock := argument("--stock", stock, parse_flag)) and not fix:
        raise InputError("--stock says what kind of config --fix is to write. Add --fix, or leave --stock out.")
    training, strict = argument("--training", training, parse_flag), argument("--strict", strict, parse_flag)
    node_ram, ignore = optional("--ram", ram, parse_size), argument("--ignore", ignore, _parse_codes)
    flags = job_flags(inference=inference, gradient_checkpointing=gradient_checkpointing, lora=lora, dtype=dtype)
    if path is STDIN and best is STDIN:
        raise InputError("CONFIG and --best cannot both be standard input. Give one of them as a file.")
    opened = open_config(path) if path else None
    new_editor = partial(_editor, opened, fix=fix) if opened else partial(DictEditor, config_in_dict(config))
    launch, editor = opened.launch if opened else Launch(), new_editor()
    measured = read_recommendation(best, for_speeds=True).best if best else None
    before = Job(editor.data, target_version(), launch.element_bytes, launch.accumulation)
    facts = gather_facts(before, launch, model, flags, training=training, ranks=ranks, nodes=nodes)
    node = Node(ranks=facts.ranks or 1, ram_bytes=node_ram or ram_bytes(), on_gpu=facts.on_gpu)
    is_assumed = any(finding.code == INFERENCE_ASSUMED for finding in facts.findings)
    gate = Gate(before, None if is_assumed else not facts.flags.inference, may_have_frozen(facts.model), fresh, stock)
    if fix and (risk := gate.risk(before)):
        raise NvmebenchError(f"--stock {risk} The config is unchanged. Give --fresh if there is none to resume.")

    def problems_in(editor: DictEditor) -> list[Problem]:
        job = replace(before, config=editor.data)
        advice = job_advice(job, _layout(job, facts), node, gate)
        return config_problems(editor, job, None, measured.nvme_path if measured else None, advice, launch=launch)

    if fix:
        repaired = repair(new_editor, gate, problems_in, ignore)
    else:
        repaired = Repaired(editor, [], [problem.finding for problem in problems_in(editor)])
    editor, world = repaired.editor, node.ranks * facts.nodes
    job = replace(before, config=editor.data)
    layout = _layout(job, facts)
    estimates = estimate(layout, node, measured) if layout and _offload_is_known(job) else None
    estimates, of_wear = with_drive_life(estimates, job, measured) if estimates else (None, [])
    found = [
        *(checkpoint_findings(job) if gate.trains or job.requires_run else ()),
        *(opened.notes(editor.data) if opened else ()),
        *facts.findings,
        *(_as_advised(finding, opened) for finding in repaired.findings),
        *(problem.finding for problem in (batch_problems(job, world, launch) if facts.ranks else ())),
        *capacity_findings(job, layout, node.ranks),
        *(() if facts.flags.inference or facts.flags.lora_rank else trainer_save_findings(job, launch)),
        *(_mismatches(job, measured, world) if measured else ()),
        *of_wear,
    ]
    findings, ignored = ([f for f in found if (f.code in ignore) == wanted] for wanted in (False, True))
    edit = None
    if opened and (repaired.fixed or job.requires_run != before.requires_run) and isinstance(editor, Editor):
        edit = save_edit(opened.file, opened.with_edit(editor))
    return CheckResult(
        opened.file.path if opened else None,
        node.ranks,
        findings,
        _not_checked(job, layout, measured, on_gpu=node.on_gpu),
        estimates,
        repaired.fixed,
        edit,
        facts.nodes,
        editor.data if fix and not opened else None,
        _doubts(job, facts, findings, ignored),
        ignored,
        strict,
        job.requires_run,
    )
