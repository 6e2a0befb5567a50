import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvmebench.errors import InputError
from nvmebench.units import parse_count, parse_duration, parse_size, short_size, size_word


@pytest.mark.parametrize("text", ["1M", "1m", "1MB", "1MiB", "1 MiB", "1048576", " 1024k ", "1048576B", 1048576.0])
def test_every_spelling_of_a_mebibyte_is_binary(text):
    assert parse_size(text) == 1048576


@pytest.mark.parametrize("text", ["", "0", "-1M", "1X", "M", "1,5M", "nan", "inf", True, None, "1e999", "9" * 5000])
def test_what_is_not_a_size_is_refused_with_an_example(text):
    with pytest.raises(InputError, match="512K"):
        parse_size(text)


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("45s", 45), ("2 min", 120), ("1.5h", 5400)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@given(st.integers(1, 2**60))
def test_a_short_size_reads_back_exactly(size):
    assert parse_size(short_size(size)) == size


@given(st.text() | st.text("0123456789.e+- kKmMiBsh"), st.sampled_from([parse_size, parse_count, parse_duration]))
def test_any_text_gives_a_positive_number_or_a_clear_error(text, parse):
    with contextlib.suppress(InputError):
        assert parse(text) > 0


@given(st.integers(1, 2**50))
def test_a_size_for_a_command_line_never_allows_more_and_loses_under_one_percent(size):
    assert 0.99 * size - 1 <= parse_size(size_word(size)) <= size + 1


@pytest.mark.parametrize("text", ["2.9G", "1.6G", "40G", "1000G", "512M"])
def test_a_round_size_is_written_as_it_was_given(text):
    assert size_word(parse_size(text)) == text
