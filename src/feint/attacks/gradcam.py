from dataclasses import dataclass

import torch

from feint.attacks.bim import descend
from feint.attacks.steps import Stepped, share_of_eps
from feint.core.rows import ranks
from feint.core.settings import setting
from feint.explaining.methods import Explainer, Method
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class GradCAM(Stepped):
    """Grad-CAM attack: BIM on the pixels that the class rests on most (Chen et al., 2022).

    A reconstruction from the abstract and the tables. S is read as the sign of the evidence.
    """

    name = "gradcam"
    norms = ("linf",)

    sign: int = setting(
        1, "S: 1 takes the evidence for the class, -1 that against it, 0 a random region", least=-1, most=1
    )
    share: float = setting(0.2, "of the pixels that may change", most=1)
    steps: int = setting(20, "gradient steps", least=1)
    step_size: float = share_of_eps(0.1)
    explanation: Method = setting("auto", "the map; auto is Grad-CAM where the model has feature maps")

    def search(self, run: Run) -> None:
        maps = run.explained(run.images, Explainer(self.explanation, signed=True))[1]
        if self.sign == 0:  # the same shape somewhere else, so that only its place differs
            _, height, width = maps.shape
            down, across = ((draw * side).long() for draw, side in zip(run.uniform(2).T, (height, width), strict=True))
            rows = (torch.arange(height, device=maps.device) + down[:, None]) % height
            columns = (torch.arange(width, device=maps.device) + across[:, None]) % width
            maps = maps.gather(1, rows[:, :, None].expand_as(maps)).gather(2, columns[:, None].expand_as(maps))
        order = ranks(-(self.sign or 1) * maps.flatten(1)).view_as(maps)
        region = order < max(1, round(self.share * maps[0].numel()))
        descend(run, run.images, self.step(run) * region[:, None], ["ce"] * self.steps)
