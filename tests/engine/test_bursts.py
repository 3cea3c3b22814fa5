from unittest import mock

import pytest

from pannier.core.messages import Accepted, Ack, Output
from pannier.worker import channel


@pytest.mark.parametrize(("step", "sizes"), [(0.015, [1, 1, 3, 3, 1]), (0.04, [1] * 9)])
def test_only_a_fast_models_text_is_held_and_never_its_first_token_or_its_end(step, sizes):
    sent = []
    bursts = channel.Bursts(mock.Mock(send=lambda answers: sent.append(len(answers))))
    answers = [Accepted(1), *[Output("a")] * 7, Ack()]
    with mock.patch.object(
        channel.time, "perf_counter", side_effect=[step * n for n in range(1, 10)]
    ):
        for answer in answers:
            bursts.add([(1, answer)])
    assert sent == sizes
