"""raytrain itself, with its logging and its run folder, made to wait for its turn on the device."""

from turns import Turns
from workloads import job_of_command

import raytrain
from raytrain.engine.distributed.gradient_sum import GradientSum
from raytrain.engine.loop import Loop

job = job_of_command()
turns = Turns(job)
step = Loop.step


def step_in_turn(loop):
    done = loop.progress.step
    if done == job["warm_up"]:
        print("loss", loop.progress.metrics["train/loss"])
    turns.before_step(done)
    step(loop)


Loop.step = step_in_turn
if job["name"].endswith("ordered-sum"):
    GradientSum._ordered = property(lambda _: True, lambda *_: None)
raytrain.train(job["config"], *job["settings"], quiet=True)
