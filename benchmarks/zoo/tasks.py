"""The tasks that several libraries' cases share."""

import torch.nn.functional as F

import raytrain


class Classification(raytrain.Task):
    """Trains a model that maps an input to the logits of its class."""

    def loss(self, rows):
        inputs, labels = rows
        return raytrain.Loss.mean(F.cross_entropy(self.model(inputs), labels, label_smoothing=0.1), len(labels))


class SeveralHeads(raytrain.Task):
    """Trains a classifier that returns its auxiliary heads' logits too, except in evaluation."""

    def loss(self, rows):
        inputs, labels = rows
        outputs = self.model(inputs)
        main, *auxiliary = outputs if self.model.training else [outputs]
        loss = F.cross_entropy(main, labels) + 0.3 * sum(F.cross_entropy(logits, labels) for logits in auxiliary)
        return raytrain.Loss.mean(loss, len(labels))
