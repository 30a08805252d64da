"""Builds attacks from their settings, and measures a classifier under one at each of several ε."""

import io
from collections.abc import Mapping

from PIL import Image
from torch import Tensor, nn

from raytrain.charts import literal, panels, png_of
from raytrain.config.attacks import ApgdSettings, AttackSettings, CustomAttackSettings
from raytrain.tasks.apgd import Apgd
from raytrain.tasks.attacks import Attack
from raytrain.tasks.custom_attack import CustomAttack

ROBUST = "robust_accuracy"


def attack_for(settings: AttackSettings) -> Attack:
    attack = Attack.of(settings)
    if isinstance(settings, ApgdSettings):
        return Apgd(**vars(attack), uses_dlr=settings.loss == "dlr")
    if isinstance(settings, CustomAttackSettings):
        return CustomAttack(**vars(attack), settings=settings)
    return attack


class Robustness:
    """Attacks at each ε of `eval.attack` in turn, from the smallest up."""

    def __init__(self, settings: AttackSettings, trained_epsilon: float | None = None) -> None:
        self._settings = settings
        self._attacks = {each.epsilons[0]: attack_for(each) for each in settings.at_each_epsilon()}
        self._headline = trained_epsilon if trained_epsilon in self._attacks else max(self._attacks)
        self.attack = self._attacks[self._headline or 0]
        """The one that `robust_accuracy` stands for: that at the ε of training if it is listed, and else the last."""

    @property
    def curve_names(self) -> dict[float, str]:
        """The metric of each ε, if there are several."""
        return {epsilon: f"{ROBUST}/{epsilon:.4g}" for epsilon in self._attacks if len(self._attacks) > 1}

    def counts(self, model: nn.Module, images: Tensor, labels: Tensor, is_right: Tensor) -> dict[str, Tensor]:
        """Counts the images that stay right. One that has fallen at some ε has fallen at all larger ones."""
        counts = {}
        is_right = is_right.clone()
        for index, (epsilon, attack) in enumerate(self._attacks.items()):
            rows = is_right.clone() if index else slice(None)
            if len(kept := labels[rows]):
                is_right[rows] &= model(attack.against_labels(model, images[rows], kept)).argmax(1) == kept
            counts[epsilon] = is_right.sum()
        return {ROBUST: counts[self._headline or 0], **{name: counts[key] for key, name in self.curve_names.items()}}

    def curve_picture(self, metrics: Mapping[str, float]) -> Image.Image:
        points = {0.0: metrics["accuracy"], **{key: metrics[name] for key, name in self.curve_names.items()}}
        (panel,) = panels(1)
        panel.plot(list(points), [100 * share for share in points.values()], marker="o", clip_on=False)
        panel.set(xlabel=f"ε ({'L2' if self._settings.is_l2 else 'L∞'})", ylabel="accuracy (%)", ylim=(0, 100))
        panel.set_title(literal(self._settings.kind))
        return Image.open(io.BytesIO(png_of(panel)))
