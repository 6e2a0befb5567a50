from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.units import MIB
from tests.support.drives import GRID


def test_keys_name_settings_exactly():
    assert DEFAULTS.key == "1M-d8-p1-block-overlap"
    assert all(Setting.from_key(setting.key) == setting for setting in [*GRID, Setting(4097, use_gds=True)])


def test_depth_beyond_the_blocks_in_a_slice_makes_no_difference():
    shallow, deep = (Setting(8 * MIB, depth, 4) for depth in (2, 128))
    assert shallow.behaviour(64 * MIB) == deep.behaviour(64 * MIB)
    assert shallow.behaviour(128 * MIB) != deep.behaviour(128 * MIB)


def test_the_32_bit_overflow_only_happens_without_overlap():
    assert "overflows" in Setting(16 * MIB, 128, overlap_events=False).fault()
    assert Setting(16 * MIB, 128, overlap_events=True).fault() is None
    assert Setting(16 * MIB, 127, overlap_events=False).fault() is None
