import json
import math
import os
from multiprocessing import Pipe

import pytest
from pydantic import ValidationError

from nvmebench.aio_setting import Setting
from nvmebench.drive.messages import Elapsed, Measure
from nvmebench.drive.workers.messages import Call, Channel, ChannelClosed, Crashed, Replies, decode, encode


def test_a_message_arrives_as_its_own_type_also_inside_another():
    ours, theirs = map(Channel, Pipe())
    call = Call(command=Measure(setting=Setting(4096, 2), op="read", size_bytes=8192, repeats=1), timeout_seconds=1)
    ours.send(call)
    assert theirs.receive() == call
    ours.connection.close()
    with pytest.raises(ChannelClosed):
        theirs.receive()


def test_a_nan_and_a_path_that_is_not_utf_8_arrive_as_they_are():
    path = os.fsdecode(b"caf\xe9")
    sent = Replies(replies=(Elapsed(seconds=math.nan), Crashed(error=path)))
    elapsed, crashed = decode(encode(sent)).replies
    assert math.isnan(elapsed.seconds)
    assert crashed.error == path


@pytest.mark.parametrize("change", [{"size_bytes": "large"}, {"pages": "tiny"}, {"stage": "confirm"}])
def test_a_wrong_or_unknown_field_is_refused(change):
    document = json.loads(encode(Measure(setting=Setting(), op="read", size_bytes=1, repeats=1)))
    document["fields"] |= change
    with pytest.raises(ValidationError):
        decode(json.dumps(document).encode())
