"""A step of training on two CPU ranks, by a script that knows nothing of syncnorm:
unedited_frameworks.py FRAMEWORK"""

import sys

import torch
import torch.distributed as dist
from torch import nn

torch.manual_seed(0)
DATA = torch.randn(8, 4) + torch.arange(8)[:, None]
norm = (nn.SyncBatchNorm if sys.argv[1] == "deepspeed" else nn.BatchNorm1d)(4, momentum=1.0)
net = nn.Sequential(norm, nn.ReLU(), nn.Linear(4, 1))


def lightning():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch, _):
            return self.net(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    options = {"logger": False, "enable_checkpointing": False, "max_epochs": 1}
    trainer = Trainer(accelerator="cpu", strategy="ddp", devices=2, **options)
    trainer.fit(Module(), torch.utils.data.DataLoader(DATA, 4))


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, loader = accelerator.prepare(net, torch.utils.data.DataLoader(DATA, 4))
    accelerator.backward(model(next(iter(loader))).mean())


def mmengine():
    from mmengine.model import BaseModel, MMDistributedDataParallel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x, mode):
            return {"loss": self.net(x).mean()}

    dist.init_process_group("gloo")
    Runner(
        MMDistributedDataParallel(module=Model()),  # The runner's own wrap needs a GPU.
        "work",
        torch.utils.data.DataLoader([{"x": x} for x in DATA.chunk(2)[dist.get_rank()]], 4),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        default_hooks={"checkpoint": None},
        launcher="pytorch",
    ).train()


def deepspeed():
    from deepspeed import initialize

    optimizer, config = torch.optim.SGD(net.parameters()), {"train_batch_size": 8}
    engine, *_ = initialize(model=net, optimizer=optimizer, config=config)
    engine.backward(engine(DATA.chunk(2)[dist.get_rank()]).mean())
    engine.step()


globals()[sys.argv[1]]()
torch.testing.assert_close(norm.running_var, DATA.double().var(0).float())
print("the statistics are the whole batch's")
