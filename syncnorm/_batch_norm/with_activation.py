"""The counterpart of timm's BatchNormAct2d, a batch norm that owns its activation."""

from torch import Tensor, nn

from .._hooks import has_hooks
from .module import SyncBatchNorm

ACTIVATION_MODULES: dict[type[nn.Module], str] = {
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.SiLU: "silu",
}


class SyncBatchNormAct(SyncBatchNorm):
    """`act(drop(norm(input)))`, in one kernel where the two children allow it.

    Only conversion makes these. Pickles name this class, so it must stay importable from here.
    """

    act: nn.Module
    drop: nn.Module

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        drop, act = self.drop, self.act
        activation = ACTIVATION_MODULES.get(type(act))
        if activation is None or type(drop) is not nn.Identity or has_hooks(act) or has_hooks(drop):
            return act(drop(super().forward(input)))
        slope = act.negative_slope if isinstance(act, nn.LeakyReLU) else 0.01
        return super().forward(input, activation=activation, negative_slope=slope)
