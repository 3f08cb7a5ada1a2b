"""The counterpart of timm's BatchNormAct2d, a batch norm that owns its activation."""

from torch import Tensor, nn

from .._torch.modules import has_hooks
from . import activations
from .module import SyncBatchNorm


class SyncBatchNormAct(SyncBatchNorm):
    """`act(drop(norm(input)))`, in one kernel where the two children allow it.

    Only conversion makes these. Pickles name this class, so it must stay importable from here.
    """

    act: nn.Module
    drop: nn.Module

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        drop, act = self.drop, self.act
        known = activations.of_module(act)
        if known is None or type(drop) is not nn.Identity or has_hooks(act) or has_hooks(drop):
            return act(drop(super().forward(input)))
        return super().forward(input, activation=known[0], negative_slope=known[1])
