"""The workloads under Lightning's Trainer, without its logger, checkpoints and progress bar."""

import os

import lightning
from workloads import Log, job_of_command, load

job = job_of_command()
rank = int(os.environ["RANK"])
model, batches = load(job, rank, job["workers"])
log = Log(job, rank)


class Module(lightning.LightningModule):
    """Hands the workload's loss and optimizer to Lightning, and logs each step."""

    def __init__(self):
        super().__init__()
        self.model = model

    def training_step(self, batch, _):
        return self.model(*batch)

    def on_train_batch_end(self, outputs, *_):
        log.step(outputs["loss"])

    def configure_optimizers(self):
        return self.model.optimizer()


lightning.Trainer(
    accelerator=job["device"],
    devices=job["workers"],
    strategy="ddp",
    max_steps=job["steps"],
    gradient_clip_val=model.clip,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(Module(), iter(batches))
