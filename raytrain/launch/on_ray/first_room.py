"""Settles how many workers a command wants, holds room for the fewest, and says what stays idle."""

import time
from dataclasses import replace

from raytrain.config.cluster import ClusterSettings
from raytrain.errors import InputError
from raytrain.launch.machine import unusable_gpus
from raytrain.launch.on_ray.capacity import Reservations
from raytrain.launch.on_ray.nodes import has_node_groups, node_resources, taken_gpus
from raytrain.launch.on_ray.sizing import Sizing
from raytrain.launch.slices import Slices, Slicing, idle_workers
from raytrain.tracking.terminal import Terminal


def take_here(room: Reservations, sizing: Sizing, terminal: Terminal) -> Slices:
    """A private instance cannot grow, so nothing is waited for."""
    needs = replace(sizing.needs, cpus=1)  # Its CPUs count processes.
    capacity = needs.fit_on(node_resources().values())
    if capacity < needs.fewest:
        raise InputError(
            f"There is no room for {needs.workers(needs.fewest)}: this machine has {needs.supply(with_cpus=False)}. "
            "Ask for less under cluster, or set RAY_ADDRESS to a larger cluster."
        )
    if needs.cluster.gpus_per_worker is None and (unusable := unusable_gpus()):
        terminal.warn(unusable)
    room.ask_for(needs.at_most(min(capacity, sizing.workers)))
    _warn_of_idle_workers(sizing, terminal)
    _explain(sizing, terminal)
    return sizing.slices


def wait_on_cluster(room: Reservations, cluster: ClusterSettings, slicing: Slicing, terminal: Terminal) -> Slices:
    """The nodes are counted again as they come. A cluster that scales from zero shows its GPUs only then."""
    started = time.monotonic()
    taken = taken_gpus()
    announced = False
    _warn_of_idle_workers(Sizing.of(cluster, slicing, list(node_resources().values())), terminal)
    while True:
        sizing = Sizing.of(cluster, slicing, list(node_resources().values()))
        sizing.require_fractions_to_fit(may_grow=has_node_groups())
        needs = sizing.needs
        room.ask_for(needs)
        if room.holds_fewest() and sizing.capacity >= needs.fewest:
            break
        if (waited := time.monotonic() - started) > max(cluster.wait_seconds, 1):
            raise needs.not_met()
        if waited > 2 and not announced:
            announced = True
            terminal.waiting(needs.waiting())
        time.sleep(0.1)
    _explain(sizing, terminal, 0 if announced else taken)
    return sizing.slices


def _warn_of_idle_workers(sizing: Sizing, terminal: Terminal) -> None:
    if idle := idle_workers(sizing.slices, sizing.needs.fewest):
        terminal.warn(idle)


def _explain(sizing: Sizing, terminal: Terminal, taken: float = 0) -> None:
    if explanation := sizing.explanation(taken):
        terminal.note(explanation)
