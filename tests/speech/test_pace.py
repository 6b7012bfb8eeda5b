"""Text keeps up with the progress where somebody watches, however fast the machine is."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from wavo.speech import pace


@pytest.mark.parametrize(("speed", "chunks"), [(1, 3), (20, 3), (100, 10), (500, 50)])
def test_a_batch_takes_a_second_or_holds_three_chunks(monkeypatch, speed, chunks):
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: now))
    limit, now, sizes = pace.Pace(), 0.0, []
    for _ in range(5):
        batch = []
        while limit.has_room:
            batch.append(Mock(chunk=Mock(seconds=10)))
            limit.begin(batch[-1])
        now += 10 * len(batch) / speed
        for recognition in batch:
            limit.finish(recognition)
        sizes.append(len(batch))
    assert sizes[0] == 1 and sizes[1:] == pytest.approx([chunks] * 4, abs=1)


def test_no_more_is_read_while_the_first_lines_wait(tiny, reading):
    reached = []
    segments = tiny.iter_segments(np.tile(reading, 10), progress=lambda done, total: reached.append(done))
    next(segments)
    segments.close()
    assert 0 < max(reached) <= 30  # a chunk's longest
