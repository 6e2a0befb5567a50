from dataclasses import fields

import pytest

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.cli.commands import cli
from nvmebench.commands.options import Definition
from nvmebench.knobs import AXES, KNOBS, flag_of
from nvmebench.zero.aio import KNOWN_KEYS


def test_every_field_of_a_setting_has_its_row_and_every_axis_its_option_and_flag():
    assert [knob.name for knob in KNOBS] == [field.name for field in fields(Setting)]
    assert {knob.name for knob in KNOBS} <= set(KNOWN_KEYS)
    assert set(AXES) <= set(Definition.flags())
    assert set(map(flag_of, AXES)) <= {flag for option in cli.commands["sweep"].params for flag in option.opts}


@pytest.mark.parametrize("knob", AXES.values(), ids=AXES)
def test_each_example_value_gives_a_key_of_its_own_that_reads_back(knob):
    settings = [Setting(**{knob.name: knob.parse(text)}) for text in knob.example.split(",")]
    assert [Setting.from_key(setting.key) for setting in settings] == settings
    assert ",".join(knob.spell(getattr(setting, knob.name)) for setting in settings) == knob.example


def test_the_key_of_the_defaults_never_changes():
    assert DEFAULTS.key == "1M-d8-p1-block-overlap"
