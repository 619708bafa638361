import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from feint.attacks.random_search import RandomSearch
from feint.attacks.steps import query_steps
from feint.core.access import Access
from feint.core.files import digest
from feint.core.random import to_normal
from feint.core.settings import setting
from feint.core.threat import Threat
from feint.errors import InputError
from feint.generators.autoencoder import Autoencoder
from feint.search.attack import Attack
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class TREMBA(Attack):
    """TREMBA: a search in the embedding of a generator trained on surrogate models (Huang and Zhang, 2020).

    The paper uses natural evolution strategies. This redraws one shrinking window of the code per query,
    and rounds the output to its signs.
    """

    name = "tremba"
    norms = ("linf",)
    needs = "scores"

    generator: str | Path | Autoencoder = setting("", "a file from `feint generator`")
    steps: int = query_steps(5000)
    decay: float = setting(0.4, "the window's side is about the number of the query to the power of minus this")

    @cached_property
    def _network(self) -> Autoencoder:
        if not self.generator:
            raise InputError(
                "tremba needs a trained generator: make one with `feint generator` or feint.train_generator, "
                "and give it as --generator FILE or TREMBA(generator=...)."
            )
        return self.generator if isinstance(self.generator, Autoencoder) else Autoencoder.load(self.generator)

    def settings(self) -> dict[str, int | float | str]:
        return super().settings() | {"generator": digest(*self._network.state_dict().values())[:16]}

    def require(self, threat: Threat, targeted: bool, access: Access) -> None:
        super().require(threat, targeted, access)
        self._network  # noqa: B018

    def search(self, run: Run) -> None:
        run, steps = run.branch(), self.steps or run.allowance(5000)
        if (channels := self._network.spec.shape[0]) != run.images.shape[1]:
            raise InputError(f"The generator is for images of {channels} channels, not {run.images.shape[1]}.")
        network = copy.deepcopy(self._network).to(run.images.device, run.images.dtype)

        def image(codes: Tensor) -> Tensor:
            return network.decode(codes, run.images).sign_().mul_(run.eps).add_(run.images).clamp_(0, 1)

        codes = network.encode(run.images)
        search = RandomSearch(run, codes, image(codes))
        channels, height, width = codes.shape[1:]
        down, across = (torch.arange(side).to(run.images) + 0.5 for side in (height, width))
        for step, uniforms in search.steps(steps - 1, 2 + channels):
            share = (step + 1) ** -self.decay
            tall, wide = max(1, round(share * height)), max(1, round(share * width))
            rows = (down - (uniforms[:, :1] * (height - tall + 1)).floor() - tall / 2).abs() < tall / 2
            columns = (across - (uniforms[:, 1:2] * (width - wide + 1)).floor() - wide / 2).abs() < wide / 2
            fresh = 1.5 * to_normal(uniforms[:, 2:, None, None])
            codes = torch.where((rows[:, :, None] & columns[:, None])[:, None], fresh, search.state.best)
            search.query(codes, image(codes))
