#!/usr/bin/env bash
# Lets several NCCL ranks share a GPU, by having NCCL take them for separate hosts:
#   torchrun --nproc-per-node 2 --no-python launch/share_gpu.sh python train.py
# The ranks take turns on the GPU, so this shows correctness, never speed.
export NCCL_HOSTID="rank$RANK" NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
exec "$@"
