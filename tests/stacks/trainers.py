"""Cases for 2 ranks: training frameworks, model libraries and detection frameworks."""

import copy
import os
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from oracle import assert_close, random
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from whole_batch import (
    assert_same_state,
    batches,
    conv_net,
    loss_of,
    reference_backward,
    train_beside,
)

import syncnorm

STEPS = 3


@contextmanager
def patched():
    syncnorm.patch()
    try:
        yield
    finally:
        syncnorm.unpatch()


def need(name):
    return pytest.importorskip(name, reason="needs the stacks extra")


def trained_reference(job, reference):
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.05)
    for step in range(STEPS):
        optimizer.zero_grad()
        reference_backward(reference, batches(job, step))
        optimizer.step()
    return reference


def loader(job):
    return torch.utils.data.DataLoader(
        [batches(job, step)[job.rank] for step in range(STEPS)], batch_size=None
    )


def case_timm(job):
    reference = need("timm").create_model("test_efficientnet", num_classes=2)
    for name, parameter in reference.to(job.device, torch.float64).named_parameters():
        if name.endswith("bias"):  # Some have no gradient, and would stay pure rounding error.
            nn.init.normal_(parameter, std=0.1)
    net = syncnorm.convert_sync_batchnorm(copy.deepcopy(reference))
    train_beside(job, DistributedDataParallel(net), reference, steps=2)
    assert_same_state(net, reference, 1e-6)


def case_hugging_face_resnet(job):
    transformers = need("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    reference = transformers.ResNetForImageClassification(config).to(job.device, torch.float64)
    net = syncnorm.fuse_activations(syncnorm.convert_sync_batchnorm(copy.deepcopy(reference)))
    model = DistributedDataParallel(net)
    train_beside(job, *(Logits(each) for each in (model, reference)))
    assert_same_state(net, reference)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


def mask_rcnn(job, **sizes):
    need("torchvision")
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=syncnorm.SyncBatchNorm,
        trainable_layers=5,
    )  # fmt: skip
    few = {"rpn_post_nms_top_n_train": 16, "box_batch_size_per_image": 8}
    return MaskRCNN(backbone, 2, **sizes, **few).to(job.device)


def one_object(job, size):
    return {
        "boxes": torch.tensor([[8.0, 8, 40, 40]], device=job.device),
        "labels": torch.ones(1, dtype=torch.int64, device=job.device),
        "masks": torch.ones(1, *size, dtype=torch.uint8, device=job.device),
    }


def case_fused_mask_rcnn_stops_capturing_though_each_image_has_a_new_size(job):
    net = syncnorm.fuse_activations(mask_rcnn(job, min_size=128, max_size=999))
    model, graphs = DistributedDataParallel(net, broadcast_buffers=False), []
    for step in range(6):
        size = (128, 160 + 32 * step + 64 * job.rank)[:: 1 if step % 2 else -1]
        # Two images: for one, torch picks the CPU's convolution by its size, and guards on that.
        losses = model([random(3, *size, device=job.device)] * 2, [one_object(job, size)] * 2)
        sum(losses.values()).backward()
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[2] == graphs[-1], graphs
    assert sum("relu" in line for line in syncnorm.fusion_report(net).values()) == 17


def case_mask_rcnn_on_images_of_different_sizes(job):
    net = mask_rcnn(job, min_size=64, max_size=160)
    model = DistributedDataParallel(syncnorm.fuse_activations(net), broadcast_buffers=False)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.002)
    size = [(64, 160), (96, 64)][job.rank]
    image = random(3, *size, device=job.device, seed=job.rank, mean=job.rank)
    target = one_object(job, size)
    first, inputs, losses = net.backbone.body.bn1, [], []
    first.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach().cpu()))
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(sum(model([image], [target]).values()))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]

    everyones = [None] * job.ranks
    dist.all_gather_object(everyones, inputs)
    assert everyones[0][0].shape != everyones[1][0].shape
    exact = nn.BatchNorm1d(64, dtype=torch.float64)
    for parts in zip(*everyones, strict=True):
        exact(torch.cat([part.flatten(2) for part in parts], 2).double())
    assert_close(first.running_mean.cpu(), exact.running_mean)
    assert_close(first.running_var.cpu(), exact.running_var)


def case_mmengine_and_mmcv(job):
    need("mmcv")
    from mmcv.cnn import ConvModule
    from mmengine.model import BaseModel, MMDistributedDataParallel
    from mmengine.optim import build_optim_wrapper
    from mmengine.registry import MODELS

    MODELS.register_module("SyncNorm", module=syncnorm.SyncBatchNorm)

    class Net(BaseModel):
        def __init__(self, norm):
            super().__init__()
            torch.manual_seed(1)
            self.body = nn.Sequential(
                ConvModule(3, 8, 3, norm_cfg={"type": norm}), ConvModule(8, 2, 1, act_cfg=None)
            )
            self.to(job.device).double()

        def forward(self, x, mode="tensor"):
            return {"loss": loss_of(self.body(x))} if mode == "loss" else self.body(x)

    net = Net("SyncNorm")
    assert type(net.body[0].norm) is syncnorm.SyncBatchNorm
    model = MMDistributedDataParallel(module=net)

    optimizer = build_optim_wrapper(model, {"optimizer": {"type": "SGD", "lr": 0.05}})
    for x in loader(job):
        model.train_step({"x": x}, optimizer)
    assert_same_state(net, trained_reference(job, Net("BN")))


def case_mmcvs_syncbn_under_patch(job):
    need("mmcv")
    from mmcv.cnn import ConvModule
    from mmengine.model import MMDistributedDataParallel

    def make(norm):
        torch.manual_seed(1)
        return ConvModule(3, 8, 3, norm_cfg={"type": norm}).to(job.device).double()

    net, reference = make("SyncBN"), make("BN")
    with patched():
        train_beside(job, MMDistributedDataParallel(module=net), reference)
    assert_same_state(net, reference)


def case_hugging_face_trainer(job):
    transformers, _ = need("transformers"), need("accelerate")
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"

    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = syncnorm.fuse_activations(
                syncnorm.convert_sync_batchnorm(conv_net(job.device))
            )

        def forward(self, x):
            return {"loss": loss_of(self.net(x))}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader([{"x": x} for x in loader(job)], batch_size=None)

    task = Task()
    arguments = transformers.TrainingArguments(
        job.folder, use_cpu=job.device.type == "cpu", max_steps=STEPS, max_grad_norm=0,
        lr_scheduler_type="constant", save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    Trainer(task, arguments, optimizers=(torch.optim.SGD(task.parameters(), lr=0.05), None)).train()
    assert_same_state(task.net, trained_reference(job, conv_net(job.device)))


def case_detectron2(job):
    pytest.importorskip("detectron2", reason="detectron2 has no wheels: install it from source")
    from detectron2.modeling.backbone.resnet import BasicStem, BottleneckBlock

    def make(norm):
        torch.manual_seed(1)
        block = BottleneckBlock(8, 16, bottleneck_channels=4, norm=norm)
        return nn.Sequential(BasicStem(3, 8, norm), block).to(job.device, torch.float64)

    for net in (make(syncnorm.SyncBatchNorm), syncnorm.convert_sync_batchnorm(make("SyncBN"))):
        reference = make("BN")
        train_beside(job, DistributedDataParallel(net), reference)
        assert_same_state(net, reference)


def case_accelerate(job):
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # Or it takes the local rank for the GPU.
    accelerator = need("accelerate").Accelerator(cpu=job.device.type == "cpu")
    net = syncnorm.convert_sync_batchnorm(conv_net(job.device))
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.05))
    assert isinstance(model, DistributedDataParallel)
    for x in loader(job):
        optimizer.zero_grad()
        accelerator.backward(loss_of(model(x)))
        optimizer.step()
    assert_same_state(net, trained_reference(job, conv_net(job.device)))


def case_lightning_plugin(job):
    need("lightning")
    from syncnorm.lightning import SyncNorm

    task = fit_with_lightning(job, plugins=[SyncNorm(fuse=True)])
    assert type(task.net[1]) is nn.BatchNorm2d and type(task.net) is nn.Sequential


def case_lightnings_own_switch_under_patch(job):
    with patched():
        fit_with_lightning(job, sync_batchnorm=True)


def fit_with_lightning(job, **options):
    lightning = need("lightning")
    from lightning.pytorch.strategies import DDPStrategy

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = conv_net("cpu")

        def training_step(self, x):
            assert isinstance(self.net[1], (syncnorm.SyncBatchNorm, nn.SyncBatchNorm))
            return loss_of(self.net(x))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    task = Task()
    lightning.Trainer(
        accelerator=job.device.type,
        strategy=DDPStrategy(parallel_devices=[job.device] * job.ranks),
        **options,
        max_epochs=1,
        use_distributed_sampler=False,
        barebones=True,
        default_root_dir=job.folder,
    ).fit(task, loader(job))
    assert_same_state(task.net.to(job.device), trained_reference(job, conv_net(job.device)))
    return task
