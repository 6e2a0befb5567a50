"""The scripts of docs/deepspeed-faults.md fail with DeepSpeed alone, as the page says, and pass under `run`."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support import cli
from tests.support.jobs import needs_memlock
from tests.support.rig import PROJECT

COMMON, *FAULTS = re.findall(r"```python\n(.*?)```", (PROJECT / "docs/deepspeed-faults.md").read_text(), re.DOTALL)
WRONG = r"AssertionError: \d+ of 10 tensors are wrong"
ERRORS = [WRONG, "consumed .* numels", "FileExistsError", WRONG, WRONG, "has no attribute 'data'", *[WRONG] * 3]
# One process takes all of them in turn, each in an empty folder.
ALL_FAULTS = f"""{COMMON}
import json
home, outcomes = os.getcwd(), []
for fault in {FAULTS!r}:
    os.chdir(tempfile.mkdtemp(dir=home))
    try:
        exec(fault, dict(globals()))
        outcomes.append(None)
    except Exception as error:
        outcomes.append(f"{{type(error).__name__}}: {{error}}")
with open(os.path.join(home, "outcomes.json"), "w") as stream:
    json.dump(outcomes, stream)
"""


def outcomes(*prefix):
    done = cli.python(*prefix, "-c", ALL_FAULTS)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(Path("outcomes.json").read_text())


@needs_memlock
@pytest.mark.usefixtures("_operator")
def test_each_script_shows_its_fault_with_deepspeed_alone():
    found = outcomes()
    assert [bool(re.search(error, str(one))) for error, one in zip(ERRORS, found, strict=True)] == [True] * 9, found


@needs_memlock
@pytest.mark.usefixtures("_operator")
def test_each_script_passes_under_run():
    assert outcomes("-m", "nvmebench", "run", "--", sys.executable) == [None] * 9
