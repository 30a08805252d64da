"""The script before the port: python plain.py, or torchrun --nproc-per-node 2 plain.py."""

import os

import torch
import torch.distributed as dist
from segmentation import Discs, UNet, dice, segmentation_loss
from torch.utils.data import DataLoader, DistributedSampler

EPOCHS = 8
BATCH = 16
CHECKPOINT = "unet.pt"


def main() -> None:
    rank = int(os.environ.get("RANK", 0))
    workers = int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(0)
    model = UNet()
    wrapped = model
    if workers > 1:
        dist.init_process_group("gloo")
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    train = Discs("train")
    sampler = DistributedSampler(train, workers, rank)
    loader = DataLoader(train, BATCH // workers, sampler=sampler, num_workers=1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    first = 0
    best = 0.0
    if os.path.exists(CHECKPOINT):
        saved = torch.load(CHECKPOINT)
        first = saved["epoch"]
        best = saved["best"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(first, EPOCHS):
        sampler.set_epoch(epoch)
        model.train()
        for images, masks in loader:
            optimizer.zero_grad()
            segmentation_loss(wrapped(images), masks).backward()
            optimizer.step()
            schedule.step()
        if rank == 0:
            model.eval()
            with torch.no_grad():
                scores = [dice(model(images) > 0, masks) for images, masks in DataLoader(Discs("valid"), BATCH)]
            score = float(sum(scores) / len(scores))
            print(f"epoch {epoch + 1}  dice {score:.4f}")
            if score > best:
                best = score
                torch.save(model.state_dict(), "best.pt")
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**states, "epoch": epoch + 1, "best": best}, CHECKPOINT)


if __name__ == "__main__":
    main()
