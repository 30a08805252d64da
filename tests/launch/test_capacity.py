"""When the bundles that Ray grants are enough to start workers on."""

from types import SimpleNamespace

import pytest

from raytrain.launch.on_ray import capacity


@pytest.fixture
def world(monkeypatch):
    """A cluster with room for at most 4 workers, whose clock, bundles and dead nodes the test sets."""
    world = SimpleNamespace(now=0, bundles=0, dead=[])
    monkeypatch.setattr(capacity, "time", SimpleNamespace(monotonic=lambda: world.now))
    monkeypatch.setattr(capacity, "unreachable", lambda nodes: set(world.dead) & set(nodes))
    monkeypatch.setattr(capacity, "live_nodes", dict)
    reservations = SimpleNamespace(
        granted=lambda _: [None] * world.bundles,
        release=lambda: None,
        exclude=lambda _: None,
        resources=SimpleNamespace(max_workers=4),
    )
    checks = SimpleNamespace(poll=lambda *_, **__: {}, have_passed=lambda _: True)
    world.capacity = capacity.Capacity(reservations, checks, print)
    return world


def counted_after(world, seconds, bundles, running=0):
    world.bundles = bundles
    world.capacity.count(running)
    world.now += seconds
    return world.capacity.count(running)


def end_group(world, nodes, leaving=()):
    world.capacity.release()
    world.capacity.exclude_lost(list(nodes))
    world.capacity.expect_again(list(nodes), leaving)


@pytest.mark.parametrize("comes_free", [True, False])
@pytest.mark.parametrize(
    ("nodes", "more", "leaving", "dead", "room"),
    [
        pytest.param("ab", 1, "", "", 3, id="growing"),
        pytest.param("abc", 0, "a", "", 2, id="a drain notice"),
        pytest.param("aabc", 0, "", "a", 2, id="a lost node with two workers"),
        pytest.param("abc", 0, "a", "a", 2, id="a drained node that is gone"),
        pytest.param("abc", 0, "", "", 3, id="a killed worker"),
        pytest.param("ab", 1, "a", "", 2, id="a drain notice while growing"),
    ],
)
def test_the_next_group_waits_only_for_room_that_comes_free_late(world, nodes, more, leaving, dead, room, comes_free):
    assert counted_after(world, 4, more, running=len(nodes)) == more
    world.dead = list(dead)
    end_group(world, nodes, list(leaving))
    assert counted_after(world, 2, room - 1) == 0
    if comes_free:
        assert counted_after(world, 1, room) == room
    else:
        assert counted_after(world, 20, room - 1) == room - 1


def test_room_that_never_came_back_is_not_waited_for_at_the_next_restart(world):
    end_group(world, "abc")
    assert counted_after(world, 20, 2) == 2
    end_group(world, "ab")
    assert counted_after(world, 1, 2) == 2
