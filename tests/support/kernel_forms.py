"""A short run through every kernel form, for compute-sanitizer (launch/sanitize.sh)."""

import os

import torch
import torch.distributed as dist
from fusion import fuse
from neighbours import Net, into_two_cats, pooled
from oracle import channels_last
from peer_ranks import LAST_EPOCH, set_epoch

import syncnorm
from syncnorm._distributed.routing import exchange_of
from syncnorm.functional import dropout_residual_layer_norm

BATCH_NORM_SHAPES = [
    (5000, 64),  # Columns, with blocks that share a tile.
    (20001, 3),  # Rows folded within a block, and a ragged end.
    (131, 301),  # Rows folded across tiles.
    (19, 301),  # Rows of elements.
    (9, 8, 5, 5),  # Small planes.
    (3, 5, 19, 21),  # Ragged planes.
    (3, 2, 99, 99),  # Ragged planes that blocks share.
    (3, 2, 64, 64),  # Whole planes.
    (0, 4, 3),
]
LARGE_SHAPES = [(50_001, 232), (41, 128, 4096), (41, 128, 4099)]  # For each walk's main loop.
LAYER_NORM_SHAPES = [
    (37, 7), (37, 96), (5, 1026), (9, 4096), (3, 12288), (0, 8),
    (21, 1025),  # Peeled, unless it has dropout.
    (100, 40_001),  # Clusters, which take several rows each.
    (2, 170_001),  # Too wide for them.
]  # fmt: skip
FEATURES = [  # Activation, residual, in place, training, masked.
    (None, False, False, True, False),
    ("relu", True, False, True, False),
    ("silu", True, False, False, False),
    ("leaky_relu", False, True, True, False),
    (None, True, False, True, True),
]


def tensor(shape, dtype, offset=0):
    flat = torch.randn(offset + torch.Size(shape).numel()).to(dtype).cuda()
    return flat[offset:].view(shape).requires_grad_()


def mask_for(shape, offset):
    size = torch.Size([shape[0], *shape[2:]])
    return (torch.rand(offset + size.numel()) < 0.5).cuda()[offset:].view(size)


def finish(outputs, leaves, layout=lambda grad: grad):
    grads = [layout(tensor(output.shape, output.dtype)) for output in outputs]
    results = [*outputs, *torch.autograd.grad(outputs, leaves, grads)]
    assert all(result.cpu().isfinite().all() for result in results)


def neighbours(dtype):
    """Pools, and a fork into two `cat`s after an add."""

    def fused(function, width):
        return fuse(Net(function, width).cuda(), everywhere=True)

    for pool, ceil_mode in [((3, 2, 1), False), ((2, 3, 1), True)]:
        net = fused(pooled(*pool, ceil_mode=ceil_mode), 24)
        x = channels_last(tensor((3, 24, 37, 30), dtype))
        finish([net(x)], [x])
        assert syncnorm.fusion_report(net) == {"norm": "fused: relu, max pool"}
    for layout in torch.clone, channels_last:
        net = fused(into_two_cats, 8)
        for side in 3, 24, 19:
            x, pad = (layout(tensor((5, 8, side, side), dtype)) for _ in range(2))
            finish(net(x, x, pad), [x], layout)
        assert syncnorm.fusion_report(net) == {"norm": "fused: silu, add"}


def exchanges():
    """The watchdog's tickets, and the peer kernel with one rank, across the wrap of its epoch."""
    os.environ["SYNCNORM_EXCHANGE"] = "peer"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    set_epoch(exchange_of(dist.group.WORLD, 0)._port, LAST_EPOCH - 4)
    for channels in (3, 600, 2500):
        layer = syncnorm.SyncBatchNorm(channels, process_group=dist.group.WORLD).cuda()
        x = tensor((9, channels), torch.float32)
        finish([layer(x)], [x])
        finish([layer(x.detach())], [layer.weight])
    dist.destroy_process_group()


def main():
    for dtype, offset in [(torch.bfloat16, 0), (torch.float32, 0), (torch.bfloat16, 1)]:
        for shape in BATCH_NORM_SHAPES:
            for activation, has_residual, inplace, training, is_masked in FEATURES:
                momentum = None if has_residual else 0.1  # Without, each block reads all channels.
                layer = syncnorm.SyncBatchNorm(shape[1], momentum=momentum, inplace=inplace)
                layer.cuda().train(training)
                x = tensor(shape, dtype, offset)
                residual = tensor(shape, dtype) if has_residual else None
                how = {"residual": residual, "activation": activation}
                how["mask"] = mask_for(shape, offset) if is_masked else None
                output = layer(x.clone() if inplace else x, **how)
                finish([output], [x, *layer.parameters(), *[residual] * has_residual])
        for shape in LAYER_NORM_SHAPES[: 2 if offset else None]:
            leaves = [tensor(size, dtype, offset) for size in [shape] * 2 + [shape[1:]] * 3]
            for returns_mask in (False, True):  # Two kernels: the module runs the first.
                outputs = dropout_residual_layer_norm(
                    *leaves[:4], input_bias=leaves[4], p=0.1, prenorm=True, return_mask=returns_mask
                )
                finish(outputs[:2], leaves)
            finish([dropout_residual_layer_norm(leaves[0])], leaves[:1])
            how = {"row_scale": tensor((shape[0], 1), dtype, offset), "zero_centered_weight": True}
            output = dropout_residual_layer_norm(*leaves[:3], out_dtype=torch.float16, **how)
            finish([output], leaves[:3])
    for shape in BATCH_NORM_SHAPES:  # Float64 takes two rounds.
        x = tensor(shape, torch.float64)
        finish([syncnorm.SyncBatchNorm(shape[1]).cuda()(x, mask=mask_for(shape, 0))], [x])
    for shape in LARGE_SHAPES:
        x, layer = tensor(shape, torch.bfloat16), syncnorm.SyncBatchNorm(shape[1]).cuda()
        finish([layer(x), layer(x, residual=x, mask=mask_for(shape, 0))], [x])
    neighbours(torch.bfloat16)
    exchanges()
    print("every form has run")


if __name__ == "__main__":
    main()
