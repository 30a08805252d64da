"""When the bundles that Ray grants are enough to start workers on."""

from types import SimpleNamespace

import pytest

from raytrain.launch.on_ray import capacity


@pytest.mark.parametrize(("granted", "seconds", "started"), [(3, 0, 3), (2, 20, 2)])
def test_a_run_that_saved_to_grow_waits_for_a_bundle_that_comes_free_late(monkeypatch, granted, seconds, started):
    world = SimpleNamespace(now=0, bundles=1)
    monkeypatch.setattr(capacity, "time", SimpleNamespace(monotonic=lambda: world.now))
    reservations = SimpleNamespace(
        granted=lambda _: [None] * world.bundles, release=lambda: None, resources=SimpleNamespace(max_workers=3)
    )
    checks = SimpleNamespace(poll=lambda *_, **__: {}, have_passed=lambda _: True)
    available = capacity.Capacity(reservations, checks, print)
    assert available.count(running=2) == 1
    available.release()
    world.bundles = 2
    available.count(running=0)
    world.now += 2
    assert available.count(running=0) == 0
    world.bundles = granted
    world.now += seconds
    assert available.count(running=0) == started
