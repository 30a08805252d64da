"""How often a classifier sees the class that a conditional GAN was asked to draw.

python benchmarks/conditional_agreement.py runs/mnist-cgan runs/mnist

Both runs must have been trained on the same classes.
"""

import argparse

import torch

import raytrain


def agreement(gan_run: str, classifier_run: str, count: int) -> list[float]:
    """For each class, the share of `count` generated images that the classifier assigns to it."""
    gan = raytrain.load_model(gan_run)
    classifier = raytrain.load_model(classifier_run)
    noise = torch.Generator().manual_seed(0)
    shares = []
    for label in range(classifier.output.out_features):
        with torch.no_grad():
            images = gan(torch.randn(count, gan.latent, generator=noise), torch.full((count,), label))
            shares.append((classifier(images).argmax(1) == label).float().mean().item())
    return shares


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gan")
    parser.add_argument("classifier")
    parser.add_argument("--each", type=int, default=1000, help="samples of each class")
    arguments = parser.parse_args()
    shares = agreement(arguments.gan, arguments.classifier, arguments.each)
    print(f"{sum(shares) / len(shares):.2%} agree; by class: {' '.join(f'{share:.1%}' for share in shares)}")
