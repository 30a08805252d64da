"""A plain script for one device, with gradient accumulation, and the switches that raytrain sets."""

import torch
from workloads import Log, job_of_command, load

job = job_of_command()
device = torch.device(job["device"])
torch.backends.cuda.matmul.allow_tf32 = job["precision"] != "fp32"
torch.backends.cudnn.allow_tf32 = job["precision"] != "fp32"
torch.backends.cudnn.benchmark = True

model, batches = load(job, rank=0, workers=1)
if device.type == "cuda":
    batches = [[column.pin_memory() for column in batch] for batch in batches]
model.to(device)
loss_of = torch.compile(model) if job["compile"] else model
optimizer = model.optimizer()
log = Log(job, rank=0)
for batch in batches:
    optimizer.zero_grad()
    total = 0
    for columns in zip(*(column.split(job["slice_size"]) for column in batch), strict=True):
        with torch.autocast(device.type, torch.bfloat16, enabled=job["precision"] == "bf16"):
            loss = loss_of(*(column.to(device, non_blocking=True) for column in columns))
        loss = loss * (len(columns[0]) / len(batch[0]))
        loss.backward()
        total = total + loss.detach()
    if model.clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), model.clip)
    optimizer.step()
    log.step(total)
