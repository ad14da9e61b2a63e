"""The threads that decode and encode."""

import threading
import weakref

import numpy as np

from chunkwright.engine.workers import Workers


def test_a_helper_that_never_began_does_not_keep_the_callers_buffers():
    workers, free = Workers(2), threading.Event()
    busy = [workers.submit(free.wait) for _ in range(2)]
    buffer = np.zeros(4)
    alive = weakref.ref(buffer)
    try:
        workers.each(buffer.fill, buffer)
        del buffer
        assert alive() is None
    finally:
        free.set()
    assert all(each.result() for each in busy)
