"""The digests that tell CI which suites it may leave out."""

from pathlib import Path

import pytest

from scripts import suites

TESTS = """
import pytest
pytestmark = pytest.mark.toy
def test_that_passes(): pass
def test_other(): {}
"""


@pytest.fixture
def _toy_suite(monkeypatch, tmp_path):
    monkeypatch.setattr(suites, "PROJECT", tmp_path)
    monkeypatch.setitem(suites.SUITES, "toy", suites.Suite("toy", ("covered*.py",)))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    Path("tests").mkdir()


@pytest.mark.parametrize(("body", "status"), [("assert False", 1), ("pytest.skip()", 0)])
def test_a_suite_with_a_failure_or_a_skip_is_not_recorded(_toy_suite, body, status):
    Path("tests/test_toy.py").write_text(TESTS.format(body))
    assert (suites.test("toy"), suites.is_current("toy")) == (status, False)


def test_a_pass_holds_until_a_covered_file_or_a_marked_test_changes(_toy_suite):
    Path("tests/test_toy.py").write_text(TESTS.format("pass"))
    assert suites.test("toy") == 0
    Path("tests/test_unmarked.py").touch()
    assert suites.is_current("toy")
    Path("covered.py").touch()
    assert not suites.is_current("toy")
    Path("covered.py").unlink()
    Path("tests/test_toy.py").write_text(TESTS.format("assert True"))
    assert not suites.is_current("toy")


@pytest.mark.parametrize("name", suites.SUITES)
def test_every_file_that_a_suite_names_exists(name):
    named = [pattern for pattern in suites.SUITES[name].patterns if "*" not in pattern]
    assert [path for path in named if not (suites.PROJECT / path).exists()] == []
