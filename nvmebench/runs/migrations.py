"""Everything that files of earlier releases lack or spell differently. The rest of the code sees only today's form.

Each function takes a JSON document, and leaves one of today's form as it is. `stored.load` reports a document on
which one of them fails as damaged.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, get_args

from nvmebench.flags import LAUNCH_LINE, Options
from nvmebench.measurements import Phase

Document = dict[str, Any]

# Commit 18fe194 told wrong data from other failures only by these words.
_WRONG_DATA = re.compile(
    r"pages do not hold what was last written|contents differ from what was written|left a file of \d+"
    r"|tensors differ from what was saved"
)
_CHECKPOINT_FUNCTIONS = (
    *("load_checkpoint", "restore_nvme_optimizer"),
    *("zero_to_fp32", "nvme_fp32_state_dict", "save_16bit_model"),
)


def _options_in(command: Sequence[str], model: type[Options]) -> Document:
    """Up to commit 6b7a4b0, a run stored its options only as the words of its command."""
    flags, options = model.flags(), Document()
    fields = {flag.name: field for field, flag in flags.items()}
    positional = [field for field, flag in flags.items() if flag.is_positional]
    words = iter(command[1:])
    for word in words:
        if word == "--":
            options[fields[LAUNCH_LINE]] = list(words)
        elif word.startswith("--") and word in fields:
            field = fields[word]
            options[field] = not model.model_fields[field].default if flags[field].is_switch else next(words, None)
        elif flags[positional[0]].many:
            options.setdefault(positional[0], []).append(word)
        else:
            options[positional.pop(0)] = word
    return options


def upgrade_plan(plan: Document, model: type[Options]) -> Document:
    options = plan["options"] if "options" in plan else _options_in(plan["command"], model) if model.flags() else {}
    # Like any other stored field, an option that a later release has added is ignored.
    upgraded = {**plan, "options": {name: value for name, value in options.items() if name in model.flags()}}
    # Commit 18fe194 knew no launcher but torchrun, and stored the write budget only among the limits.
    if plan.get("torchrun"):
        upgraded["launcher"] = "torchrun"
    if "write_budget_bytes" not in plan:
        upgraded["write_budget_bytes"] = plan.get("limits", {}).get("write_budget_bytes")
    # It did not store which settings ds_nvme_tune measures, either.
    if plan["kind"] == "tune" and not plan.get("grid"):
        upgraded["grid"] = [key for key in plan["settings"] if key.endswith("-gds") == (plan["engine"] == "gds")]
    # Up to commit 6b7a4b0, `optimize` had other names for two fields.
    return upgraded | {new: plan[old] for old, new in (("seen", "profiled"), ("offers", "machine")) if old in plan}


def _rank_steps(sample: Document) -> list[Document]:
    """These were series named `PHASE seconds` and `PHASE OP CONTENT bytes` or `wait`, with a value for each rank."""
    series, steps = sample["series"], []
    moved = [name.removesuffix(" bytes") for name in series if name.endswith(" bytes")]
    for rank in range(len(series["forward seconds"])):
        phases = {phase: series[f"{phase} seconds"][rank] for phase in get_args(Phase)}
        transfers = [
            dict(
                zip(("phase", "op", "kind"), name.split(" ", 2), strict=True),
                moved_bytes=series[f"{name} bytes"][rank],
                wait_seconds=series[f"{name} wait"][rank],
            )
            for name in moved
        ]
        steps.append({"seconds": sum(phases.values()), "phase_seconds": phases, "transfers": transfers})
    return steps


def _checkpoint_test(series: Document, notes: Document) -> Document:
    """Under each function's name, the series had its wrong tensors and the notes its error."""
    wrong = {name: series[name][0] for name in _CHECKPOINT_FUNCTIONS if name in series}
    return {
        "outcomes": {
            name: {"correct": not count, "wrong_tensors": count, "error": notes.get(name)}
            for name, count in wrong.items()
        },
        "sub_groups": series["sub_groups"][0],
        "swapped_sub_groups": series["sub_groups"][1],
        "reverted_tensors": sum(series.get("load_checkpoint reverted", ())),
        "resumed_losses": series.get("load_checkpoint losses", ()),
    }


def upgrade_sample(document: Document) -> Document:
    """Up to commit 6b7a4b0, all further measurements were lists of numbers in `series` or text in `notes`."""
    series, notes = document.get("series", {}), dict(document.get("notes", {}))
    sample = {"wrong_data": bool(_WRONG_DATA.search(str(document.get("error")))), **document, "notes": notes}
    sample |= {name: series[name][0] for name in ("peak_ram_bytes", "peak_gpu_bytes", "parameters") if name in series}
    if "forward seconds" in series:
        sample["rank_steps"] = _rank_steps(sample)
    if "sub_groups" in series:
        sample["checkpoint"] = _checkpoint_test(series, notes)
    if isinstance(notes.get("job"), str):
        notes["job"] = json.loads(notes["job"])
    if "busy_cpus" in notes:
        of_ranks = zip(sample["ranks"], notes["busy_cpus"].split(), notes["huge_bytes"].split(), strict=True)
        sample["ranks"] = [{**rank, "busy_cpu_share": busy, "huge_bytes": huge} for rank, busy, huge in of_ranks]
        notes["huge_bytes"] = min(map(int, notes["huge_bytes"].split()))
    return sample


def upgrade_best(best: Document) -> Document:
    """Commit 18fe194 named the settings that lost data only in its findings."""
    if "disqualified" in best:
        return best
    seen = (finding["seen"] for finding in best.get("findings", ()))
    return {**best, "disqualified": [text.partition(" failed: ")[0] for text in seen if _WRONG_DATA.search(text)]}
