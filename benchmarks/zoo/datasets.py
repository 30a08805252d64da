"""Seeded synthetic data, in the forms that the libraries' models take."""

from collections import UserDict

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate

from benchmarks.zoo.case import ROWS

CLASSES = 5
VOCABULARY = 48
IGNORED = -100
_FIRST_WORD = 4  # The ids below it are for padding, masks and the like.
_MASK = 3


class Synthetic(Dataset):
    """Draws all its samples at once. `size` is an image's side, or a sequence's greatest length."""

    collate = staticmethod(default_collate)

    def __init__(self, split: str, size: int = 32) -> None:
        self.size = size
        with torch.random.fork_rng([]):
            torch.manual_seed(list(ROWS).index(split))
            self.samples = [self.draw() for _ in range(ROWS[split])]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int):
        return self.samples[index]

    def draw(self):
        raise NotImplementedError

    def image(self) -> torch.Tensor:
        return torch.randn(3, self.size, self.size)


def _between(low: int, high: int) -> int:
    return int(torch.randint(low, high + 1, ()))


def _words(length: int) -> torch.Tensor:
    return torch.randint(_FIRST_WORD, VOCABULARY, (length,))


def _pad(samples: list[dict]) -> UserDict:
    """Pads to the longest sample. Like a tokenizer's batch, the result is a mapping and no dict."""
    batch = UserDict()
    for key in samples[0]:
        filler = IGNORED if key == "labels" else 0
        batch[key] = pad_sequence([sample[key] for sample in samples], batch_first=True, padding_value=filler)
    return batch


class Images(Synthetic):
    """Each sample is an image and its class."""

    def draw(self):
        return self.image(), _between(0, CLASSES - 1)


class DoubleImages(Images):
    """The images are float64."""

    def image(self):
        return super().image().double()


class Videos(Synthetic):
    """Each sample is a clip of four frames and its class."""

    def draw(self):
        return torch.randn(3, 4, self.size, self.size), _between(0, CLASSES - 1)


class Pixels(Synthetic):
    """Each sample is an image alone, under the name that transformers gives it."""

    def draw(self):
        return {"pixel_values": self.image()}


class Segments(Synthetic):
    """Each sample is an image with a class for each pixel."""

    def draw(self):
        return {"pixel_values": self.image(), "labels": torch.randint(CLASSES, (self.size, self.size))}


class Objects(Synthetic):
    """Each sample is an image of its own width, with up to three objects. A batch is a pair of tuples."""

    @staticmethod
    def collate(samples):
        return tuple(zip(*samples, strict=True))

    def draw(self):
        image = torch.rand(3, self.size, self.size + _between(0, 8))
        count = _between(1, 3)
        corners = torch.randint(self.size // 2, (count, 2))
        sides = torch.randint(self.size // 4, self.size // 2, (count, 2))
        boxes = torch.cat([corners, corners + sides], dim=1)
        masks = torch.zeros(count, *image.shape[1:], dtype=torch.uint8)
        for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
            mask[top:bottom, left:right] = 1
        return image, {"boxes": boxes.float(), "labels": torch.randint(1, CLASSES, (count,)), "masks": masks}


class DoubleObjects(Objects):
    """The images and boxes are float64."""

    def draw(self):
        image, target = super().draw()
        return image.double(), target | {"boxes": target["boxes"].double()}


class CentredObjects(Synthetic):
    """Objects as DETR takes them: the images are stacked, and the labels stay a list of dicts."""

    @staticmethod
    def collate(samples):
        images, labels = zip(*samples, strict=True)
        return {"pixel_values": torch.stack(images), "labels": list(labels)}

    def draw(self):
        count = _between(1, 3)
        boxes = 0.25 + torch.rand(count, 4) / 4
        return self.image(), {"boxes": boxes, "class_labels": torch.randint(CLASSES, (count,))}


class Texts(Synthetic):
    """Each sample is a text of its own length, which is also its labels."""

    collate = staticmethod(_pad)

    def draw(self):
        words = _words(_between(3, self.size))
        return {"input_ids": words, "attention_mask": torch.ones_like(words), "labels": words}


class PackedTexts(Synthetic):
    """Each sample is a text of the full length."""

    def draw(self):
        words = _words(self.size)
        return {"input_ids": words, "labels": words}


class MaskedTexts(Texts):
    """Only the masked words of a text have labels."""

    def draw(self):
        sample = super().draw()
        words = sample["input_ids"]
        masked = torch.rand(len(words)) < 0.2
        masked[:2] = torch.tensor([False, True])  # Some words are masked, and never all.
        return sample | {"input_ids": words.masked_fill(masked, _MASK), "labels": words.masked_fill(~masked, IGNORED)}


class Translations(Texts):
    """The labels of a text are another text."""

    def draw(self):
        return super().draw() | {"labels": _words(_between(2, self.size))}


class Captions(Texts):
    """Each sample is an image and a text."""

    def draw(self):
        words = _words(_between(3, 8))
        return {"pixel_values": self.image(), "input_ids": words, "attention_mask": torch.ones_like(words)}


class Waveforms(Texts):
    """Each sample is a sound of its own length, and its transcript."""

    def draw(self):
        sound = torch.randn(_between(self.size // 2, self.size))
        mask = torch.ones(len(sound), dtype=torch.long)
        return {"input_values": sound, "attention_mask": mask, "labels": _words(_between(2, 5))}


class Spectrograms(Texts):
    """Each sample is a spectrogram of 16 bands, and its transcript."""

    def draw(self):
        return {"input_features": torch.randn(16, self.size), "labels": _words(_between(2, 8))}
