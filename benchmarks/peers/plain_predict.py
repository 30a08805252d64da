"""Classifies a folder of JPEGs with a plain DataLoader loop: plain_predict.py RUN FOLDER OUT LOADERS"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import raytrain


class Images(torch.utils.data.Dataset):
    """The JPEGs below a folder, as floats (channels, height, width)."""

    def __init__(self, folder):
        self.files = sorted(map(str, Path(folder).rglob("*.jpg")))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        pixels = np.array(Image.open(self.files[index]).convert("RGB"))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, self.files[index]


def main(run, folder, out, loaders):
    model = raytrain.load_model(run)
    classes = json.loads(next(Path(run).glob("checkpoints/*/schema.json")).read_text())["classes"]
    with open(out, "w", newline="") as table, torch.inference_mode():
        writer = csv.writer(table)
        writer.writerow(["file", "class", "probability"])
        for images, files in torch.utils.data.DataLoader(Images(folder), 64, num_workers=int(loaders)):
            probabilities, indices = model(images).softmax(1).max(1)
            names = [classes[index] for index in indices.tolist()]
            writer.writerows(zip(files, names, probabilities.tolist(), strict=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
