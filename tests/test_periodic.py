import threading

from raytrain.periodic import Periodic, ticks


def test_a_wait_polls_once_even_with_no_time_and_goes_on_until_its_timeout():
    assert list(ticks(60, timeout=0)) == [0.0]
    waited = list(ticks(0.001, timeout=0.02))
    assert waited == sorted(waited)
    assert len(waited) > 1


def test_work_may_cancel_itself_and_finish_is_the_last_call():
    calls = []
    finished = threading.Event()

    def work():
        calls.append("work")
        if len(calls) == 3:
            periodic.cancel()

    periodic = Periodic("test", 0.001, work, finish=finished.set)
    periodic.start()
    assert finished.wait(60)
    assert periodic.close()
    assert calls == ["work"] * 3


def test_closing_gives_up_on_work_that_is_stuck():
    released = threading.Event()
    periodic = Periodic("test", 60, released.wait, finish=released.wait).start()
    assert not periodic.close(timeout=0.01)
    released.set()
    assert periodic.close()
