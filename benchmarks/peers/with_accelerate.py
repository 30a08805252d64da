"""The plain script under Accelerate."""

from accelerate import Accelerator
from workloads import Log, job_of_command, load

job = job_of_command()
accelerator = Accelerator(cpu=job["device"] == "cpu")
assert accelerator.num_processes == job["workers"]
model, batches = load(job, accelerator.process_index, job["workers"])
wrapped, optimizer = accelerator.prepare(model, model.optimizer())
log = Log(job, accelerator.process_index)
for batch in batches:
    optimizer.zero_grad()
    loss = wrapped(*(column.to(accelerator.device, non_blocking=True) for column in batch))
    accelerator.backward(loss)
    if model.clip:
        accelerator.clip_grad_norm_(model.parameters(), model.clip)
    optimizer.step()
    log.step(loss)
accelerator.wait_for_everyone()
accelerator.end_training()
