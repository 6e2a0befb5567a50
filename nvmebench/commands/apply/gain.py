"""What a result gains a config: how its own `aio` values compare with those measured, and that in one sentence."""

import operator
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from nvmebench.aio_setting import Setting
from nvmebench.commands.best import JobBest
from nvmebench.drive.best import Best
from nvmebench.drive.candidates import octaves_between
from nvmebench.search.stats import WORTHWHILE_RATIO
from nvmebench.zero.checkpoints import checkpoint_findings
from nvmebench.zero.gate import Gate
from nvmebench.zero.job import Job


def _is_within(setting: Setting, other: Setting) -> bool:
    """It has no larger blocks, no more threads, and no more bytes in flight."""
    own, others = (
        (one.block_size, one.intra_op_parallelism, one.block_size * one.queue_depth * one.intra_op_parallelism)
        for one in (setting, other)
    )
    return all(map(operator.le, own, others))


def _neighbours(best: Best, own: Setting) -> tuple[Setting | None, Setting | None]:
    """The nearest measured setting that lies below `own`, and the nearest above it."""
    own = own.on_libaio
    nearest = sorted(map(Setting.from_key, best.speed_ratios), key=lambda one: (octaves_between(one, own), one))
    below = next((one for one in nearest if _is_within(one, own)), None)
    return below, next((one for one in nearest if _is_within(own, one)), None)


def is_below_the_grid(best: Best, own: Setting) -> bool:
    below, above = _neighbours(best, own)
    return bool(above and not below)


def estimated_share(best: Best, own: Setting) -> float | None:
    """The speed of `own` over the chosen setting's. Only a neighbour below it can vouch for it."""
    below, above = _neighbours(best, own)
    return geometric_mean(best.speed_ratios[one.key] for one in (below, above) if one) if below else None


def is_slower(best: Best, own: Setting) -> bool:
    """An estimate alone may be noise, so a neighbour must also have been clearly slower than the chosen setting."""
    share = estimated_share(best, own)
    has_slow_neighbour = any(one and one.key in best.slower for one in _neighbours(best, own))
    return own.on_libaio.key in best.slower or bool(share and share * WORTHWHILE_RATIO <= 1 and has_slow_neighbour)


def _of_aio(best: Best, before: Setting, after: Setting) -> str:
    if before == after:
        is_level = best.verdict == "no-gain" and estimated_share(best, before) and not is_slower(best, before)
        is_fastest = is_level or (before == best.aio and best.verdict != "unconfirmed")
        return f"keeps {before}" + (", since the sweep found nothing clearly faster" if is_fastest else "")
    gains = [
        (best.aio, best.gain if best.verdict == "improved" else None),
        *((a.aio, a.gain) for a in best.alternatives),
    ]
    confirmed = next((gain for setting, gain in gains if gain and setting == after), None)
    if confirmed and best.baseline and best.baseline.aio == before:
        return f"swaps {confirmed} as fast with {after}"
    old, new = estimated_share(best, before), estimated_share(best, after)
    if old and new and is_slower(best, before):
        return f"swaps an estimated {new / old:.2f}× as fast with {after} as with {before}"
    unknown = "did not find clearly slower" if old else "did not measure"
    return f"has {after} in place of {before}, which the run {unknown}"


def _gains(best: Best | None, before: Job, after: Job, env: Sequence[str], repairs_checkpoints: bool) -> Iterator[str]:
    if isinstance(best, JobBest):
        if best.gain and best.verdict == "improved":
            yield f"steps {best.gain} as fast"
        elif best.verdict == "leaner":
            yield "takes less RAM"
    elif best:
        yield _of_aio(best, before.aio, after.aio)
        if env and best.env_gain_just_freed:
            yield "gets huge pages, without which it swaps more slowly in some launches"
        elif env and best.env_gain:
            yield f"reads {best.env_gain.ratio:.2f}× as fast on huge pages"
    elif before.aio != after.aio:
        yield f"has {after.aio} in place of {before.aio}"
    if repairs_checkpoints:
        yield "gets checkpoints that resume and export correctly from `nvmebench run`"


def describe_gain(best: Best | None, gate: Gate, after: Job, env: Sequence[str], repaired_keys: Sequence[str]) -> str:
    """`env` names the variables that the job is to get, and `repaired_keys` those whose faults the edit removed."""
    is_at_risk = after.requires_run or bool(gate.trains and checkpoint_findings(after, ""))
    parts = list(_gains(best, gate.before, after, env, is_at_risk and not gate.stock))
    if repaired_keys:
        parts.append(f"has {', '.join(repaired_keys)} repaired")
    listed = f"{', '.join(parts[:-1])}, and {parts[-1]}" if parts[1:] else "".join(parts)
    return f"The job {listed}." if parts else ""
