#!/usr/bin/env bash
# Run this on every node, in an environment with syncnorm:
#   NODES=2 RENDEZVOUS=first-node:29400 launch/multi_node.sh examples/train.py --checkpoint FILE
# When a rank or node fails, torchrun starts all ranks again, and the script resumes from its
# checkpoint, which must be on storage that all nodes share. The rendezvous host must stay up.
set -euo pipefail

# Without this, restarted ranks find the addresses of their dead predecessors in the store.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

exec python -m torch.distributed.run \
  --nnodes "${NODES:?set NODES to the number of nodes}" \
  --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  --rdzv-backend c10d \
  --rdzv-endpoint "${RENDEZVOUS:?set RENDEZVOUS to host:port of one node}" \
  --rdzv-id "${JOB_ID:-syncnorm}" \
  --max-restarts "${MAX_RESTARTS:-3}" \
  "$@"
