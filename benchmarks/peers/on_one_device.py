"""A plain script for one device, with gradient accumulation, and the switches that raytrain sets."""

import torch
from turns import Turns
from workloads import job_of_command, load

job = job_of_command()
device = torch.device(job["device"])
torch.backends.cuda.matmul.allow_tf32 = job["precision"] != "fp32"
torch.backends.cudnn.allow_tf32 = job["precision"] != "fp32"
torch.backends.cudnn.benchmark = True

model, batches = load(job, rank=0, workers=1)
if device.type == "cuda":
    batches = [[column.pin_memory() for column in batch] for batch in batches]
model.to(device)
if job["compile"]:
    model.compile_in(job["compile"])
optimizer = model.optimizer()
accumulates = len(batches[0][0]) > job["slice_size"]
if accumulates:  # A compiled CUDA graph would overwrite the gradients that it has made itself.
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
turns = Turns(job)
total = torch.zeros((), device=device)
for done, batch in enumerate(batches):
    if done and done % job["every"] == 0:  # Like raytrain, it waits for the device only to log.
        mean = total.item() / job["every"]
        total.zero_()
        if done == job["warm_up"]:
            print("loss", mean)
    turns.before_step(done)
    optimizer.zero_grad(set_to_none=not accumulates)
    for columns in zip(*(column.split(job["slice_size"]) for column in batch), strict=True):
        if job["compile"]:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device.type, torch.bfloat16, enabled=job["precision"] == "bf16"):
            loss = model(*(column.to(device, non_blocking=True) for column in columns))
        if accumulates:
            loss = loss * (len(columns[0]) / len(batch[0]))
        loss.backward()
        total += loss.detach()
    if model.clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), model.clip)
    optimizer.step()
