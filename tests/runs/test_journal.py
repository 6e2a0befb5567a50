import signal
from pathlib import Path

import pytest

from nvmebench.runs import journal
from nvmebench.search.samples import Request, Sample


def test_a_sample_that_ctrl_c_interrupts_is_both_counted_and_stored(monkeypatch):
    path = Path("samples.jsonl")
    path.touch()
    opened, real = journal.Journal(path), journal.to_document
    monkeypatch.setattr(journal, "to_document", lambda sample: signal.raise_signal(signal.SIGINT) or real(sample))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        opened.append(Sample(Request("screen", "a", "read")))
    signal.signal(signal.SIGINT, previous)
    assert len(opened.samples) == len(path.read_text().splitlines()) == 1
