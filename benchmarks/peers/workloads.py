"""The workloads as a competent user writes them. Tensors have raytrain's names, so that all start from one file."""

import json
import sys
import time

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F


class Workload(nn.Module):
    """A model with its loss and its optimizer. `forward` gives the mean loss of a worker's rows."""

    clip = None

    def __init__(self, job):
        super().__init__()
        self.job = job
        self.tuned = job["tuned"]
        self.Linear = nn.Linear
        self.fused = {"fused": True} if self.tuned else {}
        if self.tuned:
            from raytrain.heap import keep_freed_memory
            from raytrain.models.linear import Linear

            self.Linear = Linear
            keep_freed_memory()

    def compile_in(self, mode):
        self.compile(mode=mode)


class Lstm(Workload):
    """The two-layer LSTM of `ptb-small`, which carries its state from step to step."""

    clip = 0.25

    def build(self):
        self.embedding = nn.Embedding(10000, 200)
        self.output = self.Linear(200, 10000)
        self.layers = nn.ModuleList(nn.LSTM(200, 200, batch_first=True) for _ in range(2))
        self.state = [None, None]

    def forward(self, inputs, targets):
        hidden = self.embedding(inputs)
        for index, layer in enumerate(self.layers):
            with torch.autocast(hidden.device.type, enabled=False):  # raytrain keeps recurrent layers in fp32.
                hidden, state = layer(hidden, self.state[index])
            self.state[index] = tuple(part.detach() for part in state)
        return F.cross_entropy(self.output(hidden).flatten(0, 1), targets.flatten())

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 20, **self.fused)


class Block(nn.Module):
    """A transformer block that normalises before its attention and before its MLP."""

    def __init__(self, width, heads, bias, dropout, linear):
        super().__init__()
        self.dropout = dropout
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.attention_in = linear(width, 3 * width, bias)
        self.attention_out = linear(width, width, bias)
        self.mlp_in = linear(width, 4 * width, bias)
        self.mlp_out = linear(4 * width, width, bias)

    def forward(self, hidden):
        parts = self.attention_in(self.attention_norm(hidden)).chunk(3, 2)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout, is_causal=True)
        hidden = hidden + F.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)), self.dropout)
        return hidden + F.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(hidden)))), self.dropout)


class Gpt(Workload):
    """A GPT with a tied output layer, of the size that the job gives."""

    clip = 1.0

    def build(self):
        shape = self.job["model"]
        width = self.job["model"]["hidden"]
        bias = self.job["model"]["bias"]
        with safetensors.safe_open(self.job["weights"], "pt") as weights:
            vocabulary = weights.get_slice("embedding.weight").get_shape()[0]
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(shape["context"], width)
        self.dropout = shape["dropout"]
        blocks = (Block(width, shape["heads"], bias, self.dropout, self.Linear) for _ in range(shape["layers"]))
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width, bias=bias)
        self.output = self.Linear(width, vocabulary, False)
        self.output.weight = self.embedding.weight

    def forward(self, inputs, targets):
        hidden = F.dropout(self.embedding(inputs) + self.positions.weight, self.dropout)
        logits = self.output(self.norm(self.blocks(hidden)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def optimizer(self):
        matrices = [parameter for parameter in self.parameters() if parameter.ndim > 1]
        vectors = [parameter for parameter in self.parameters() if parameter.ndim <= 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        settings = self.job["optimizer"]
        return torch.optim.AdamW(groups, settings["lr"], tuple(settings["betas"]), **self.fused)


class Residual(nn.Module):
    """A residual block whose shortcut has no parameters."""

    def __init__(self, inputs, outputs, tuned):
        super().__init__()
        self.added = (outputs - inputs) // 2
        self.tuned = tuned
        self.first = nn.Conv2d(inputs, outputs, 3, 2 if self.added else 1, 1, bias=False)
        self.second = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.first_norm = nn.BatchNorm2d(outputs)
        self.second_norm = nn.BatchNorm2d(outputs)

    def forward(self, maps):
        change = self.second_norm(self.second(self.first_norm(self.first(maps)).relu_()))
        if self.tuned and self.added:
            maps = F.pad(maps.movedim(1, 3)[:, ::2, ::2], (self.added, self.added)).movedim(3, 1)
        if self.tuned:
            return change.add_(maps).relu_()
        shortcut = F.pad(maps[:, :, ::2, ::2], (0, 0, 0, 0, self.added, self.added)) if self.added else maps
        return (change + shortcut).relu_()


class ResNet(Workload):
    """ResNet-20 for CIFAR-10, trained on random crops and flips."""

    def build(self):
        widths = [16] * 3 + [32] * 3 + [64] * 3
        self.normalize = nn.Module()
        for name in ("mean", "deviation"):
            self.normalize.register_buffer(name, torch.zeros(3, 1, 1))
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(True))
        self.blocks = nn.Sequential(*map(Residual, [16, *widths], widths, [self.tuned] * 9))
        self.output = nn.Linear(64, 10)

    def logits(self, images):
        images = (images - self.normalize.mean) / self.normalize.deviation
        maps = self.blocks(self.stem(images))
        return self.output(maps.movedim(1, 3).mean((1, 2)) if self.tuned else maps.mean((2, 3)))

    def augmented(self, pixels):
        padded = F.pad(pixels, (0, 0, 4, 4, 4, 4))
        device = pixels.device
        rows, columns = torch.randint(9, (2, len(pixels), 1), device=device) + torch.arange(32, device=device)
        crops = padded[torch.arange(len(pixels), device=device)[:, None, None], rows[:, :, None], columns[:, None, :]]
        crops = crops.where(torch.rand(len(crops), 1, 1, 1, device=crops.device) < 0.5, crops.flip(2))
        images = crops.permute(0, 3, 1, 2)  # This is channels-last.
        if not self.tuned:
            images = images.contiguous()
        return images / 255

    def forward(self, pixels, labels):
        return F.cross_entropy(self.logits(self.augmented(pixels)), labels)

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.1, 0.9, weight_decay=1e-4, **self.fused)


class Pgd(ResNet):
    """The same ResNet, trained on images that ten steps of PGD have attacked."""

    def forward(self, pixels, labels):
        images = self.augmented(pixels)
        epsilon = 8 / 255
        attacked = (images + torch.empty_like(images).uniform_(-epsilon, epsilon)).clamp(0, 1)
        self.eval()
        for _ in range(10):
            (gradient,) = torch.autograd.grad(F.cross_entropy(self.logits(attacked.requires_grad_()), labels), attacked)
            change = attacked.detach() + 2 / 255 * gradient.sign() - images
            attacked = (images + change.clamp(-epsilon, epsilon)).clamp(0, 1)
        self.train()
        return F.cross_entropy(self.logits(attacked), labels)


class MnistPgd(Workload):
    """The convolutional net of `mnist-pgd`, trained on digits that forty steps of PGD have attacked."""

    def build(self):
        self.first = nn.Conv2d(1, 32, 4, 2, 1)
        self.second = nn.Conv2d(32, 64, 4, 2, 1)
        self.hidden = nn.Linear(64 * 7 * 7, 1024)
        self.output = nn.Linear(1024, 10)

    def loss(self, images, labels):
        features = self.second(self.first(images).relu()).relu()
        return F.cross_entropy(self.output(self.hidden(features.flatten(1)).relu()), labels)

    def ascend(self, attacked, images, labels):
        gradient = torch.func.grad(self.loss)(attacked, labels)
        return (images + (attacked + 0.01 * gradient.sign() - images).clamp(-0.3, 0.3)).clamp(0, 1)

    def compile_in(self, mode):
        """Compiles one step of the attack. Forty in one graph would take minutes to compile."""
        self.ascend = torch.compile(self.ascend, mode=mode)

    def forward(self, pixels, labels):
        images = pixels.permute(0, 3, 1, 2) / 255
        attacked = (images + torch.empty_like(images).uniform_(-0.3, 0.3)).clamp(0, 1)
        for _ in range(40):
            if self.job["compile"]:
                with torch.no_grad():
                    attacked = self.ascend(attacked, images, labels).clone()
            else:
                (gradient,) = torch.autograd.grad(self.loss(attacked.requires_grad_(), labels), attacked)
                change = attacked.detach() + 0.01 * gradient.sign() - images
                attacked = (images + change.clamp(-0.3, 0.3)).clamp(0, 1)
        return self.loss(attacked, labels)

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), 1e-4, **self.fused)


WORKLOADS = {"lstm": Lstm, "gpt": Gpt, "gpt2": Gpt, "resnet": ResNet, "pgd": Pgd, "mnist-pgd": MnistPgd}


def job_of_command():
    return json.loads(sys.argv[1])


def load(job, rank, workers):
    """The model, and this worker's rows of each step. They are in memory, so that the peers pay nothing for data."""
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    model = WORKLOADS[job["workload"]](job)
    model.build()
    model.load_state_dict(safetensors.torch.load_file(job["weights"]))
    stored = np.load(job["batches"])
    batches = [
        [torch.tensor(stored[f"{step}/{column}"]).chunk(workers)[rank] for column in range(2)]
        for step in range(job["steps"])
    ]
    return model, batches


class Log:
    """Records losses and times. Like raytrain, it waits for the device only at the first step and at each record."""

    def __init__(self, job, rank):
        self.job = job
        self.rank = rank
        self.done = 0
        self.times = {}
        # A list of tensors would fragment the heap, and slow the peers unfairly.
        self.losses = torch.zeros(job["steps"], device=job["device"])

    def step(self, loss):
        self.losses[self.done] = loss.detach()
        self.done += 1
        step = self.done
        if step == 1 or step % self.job["every"] == 0:
            loss.item()
            self.times[step] = time.time()
        if step == self.job["steps"]:
            with open(f"{self.job['out']}/rank-{self.rank}.json", "w") as file:
                json.dump({"times": self.times, "losses": self.losses.tolist()}, file)
