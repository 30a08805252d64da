"""When the places that Ray grants are enough to start workers on."""

from types import SimpleNamespace

import pytest

from raytrain.launch.on_ray import capacity as vacancies


@pytest.mark.parametrize(("granted", "seconds", "started"), [(3, 0, 3), (2, 20, 2)])
def test_a_run_that_saved_to_grow_waits_for_a_place_that_comes_free_late(monkeypatch, granted, seconds, started):
    world = SimpleNamespace(now=0, places=1)
    monkeypatch.setattr(vacancies, "time", SimpleNamespace(monotonic=lambda: world.now))
    room = SimpleNamespace(places=lambda _: [None] * world.places, release=lambda: None, selector={})
    checks = SimpleNamespace(problems=lambda *_, **__: {}, have_passed=lambda _: True)
    found = vacancies.Capacity(room, checks, 3, print)
    assert found.count(running=2) == 1
    found.hand_over()
    world.places = 2
    found.count(running=0)
    world.now += 2
    assert found.count(running=0) == 0
    world.places = granted
    world.now += seconds
    assert found.count(running=0) == started
