import contextlib
import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.commands.options import Definition, SweepOptions
from nvmebench.commands.sweep.spec_files import expand_grid, over, parse_definition, read_preset, with_definition
from nvmebench.config.document import parse_text
from nvmebench.errors import InputError
from nvmebench.knobs import AXES
from nvmebench.units import KIB, MIB


def from_spec(text, name="spec.yaml", encoding="utf-8", **flags):
    Path(name).write_text(text, encoding=encoding)
    return with_definition(SweepOptions(spec=Path(name), **flags))


def test_the_default_grid_holds_ds_nvme_tunes_and_deepspeeds_defaults():
    grid = set(expand_grid(read_preset("default")))
    theirs = itertools.product((MIB, 8 * MIB), (32, 128), (1, 2, 4, 8), (False, True), (False, True))
    assert len(grid) >= 300
    assert {DEFAULTS, *itertools.starmap(Setting, theirs)} <= grid


@pytest.mark.parametrize(("name", "count"), [("quick", 18), ("default", 320), ("thorough", 1260), ("gds", 12)])
def test_presets_have_the_sizes_that_they_state(name, count):
    assert len(expand_grid(read_preset(name))) == count


def test_flags_win_over_the_spec_which_wins_over_the_preset():
    definition = from_spec("block_size: 64K, 2 MiB\nqueue_depth: 2", preset="quick", queue_depth=[16])
    assert (definition.block_size, definition.queue_depth, definition.parallelism) == (
        (64 * KIB, 2 * MIB),
        (16,),
        (1, 4, 8),
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ds_nvme_tunes_sweep_config_means_what_it_means_there(encoding):
    text = json.dumps({"block_size": ["128K"], "sequential_requests": [True], "io_parallel": [1, 8]})
    grid = expand_grid(from_spec(text, "sweep.json", encoding))
    assert grid == [Setting(128 * KIB, 32, threads, False, False) for threads in (1, 8)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("blocksize: [1M]", "Use block_size"),
        ("queue_depth: [8, many]", "queue_depth: 'many'"),
        ("block_size: []", "empty"),
        ("parallelism: [1]\nio_parallel: [2]", "another key"),
        ("block_size: [1M\nqueue_depth: 8", "line 2"),
        ("- 1M", "no sweep definition"),
        ("schema: 2", "Upgrade"),
    ],
)
def test_a_bad_spec_names_its_fault(text, cause):
    with pytest.raises(InputError, match=cause):
        from_spec(text)


def test_an_enormous_grid_is_refused_before_it_is_built():
    many = range(1, 1001)
    with pytest.raises(InputError, match="1,000,000,000 settings"):
        expand_grid(Definition(block_size=many, queue_depth=many, parallelism=many))


_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text("1 ,Mtrue"), st.lists, max_leaves=4
)
_KEYS = st.sampled_from([*AXES, "io_size", "sequential_requests", "strategy", "time_budget", "schema", "x"])


@given(st.dictionaries(_KEYS, _VALUES).map(json.dumps) | st.text("block_size:[]{},-&*!|>'\"1M \n#%?"))
def test_any_spec_gives_a_grid_or_a_clear_error(text):
    with contextlib.suppress(InputError):
        definition = parse_definition(parse_text(text, Path("spec.yaml")).data, "spec.yaml")
        assert expand_grid(over(definition, Definition(block_size=MIB, queue_depth=8, parallelism=1)))
