#!/usr/bin/env bash
# Run this on every node, in an environment with syncnorm:
#   NODES=2 RENDEZVOUS=first-node:29400 launch/multi_node.sh examples/train.py --checkpoint FILE
# When a rank fails, or a node is lost and started again, torchrun restarts all ranks, and the
# script resumes from its checkpoint, which must be on storage that all nodes share. If the
# rendezvous node is lost, the job ends on the others too: run this again on every node.
set -euo pipefail
: "${NODES:?set NODES to the number of nodes}" "${RENDEZVOUS:?set RENDEZVOUS to host:port of one node}"

# Without this, restarted ranks find the addresses of their dead predecessors in the store.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# torchrun would guess both from the host name. The rendezvous node is the one that has that
# address, and the others give the address by which they reach it.
wait=${WAIT_SECONDS:-600}
find_address='
import socket, sys
host = sys.argv[1].rpartition(":")[0].strip("[]") or sys.argv[1]
family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
probe = socket.socket(family, kind)
probe.connect(target)
mine, is_loopback = probe.getsockname()[0], target[0].startswith(("127.", "::1"))
print(host if is_loopback else f"{host} is_host=1," if mine == target[0] else f"{mine} is_host=0,")'
until facts=$(python -S -c "$find_address" "$RENDEZVOUS"); do  # A late node may have no name yet.
  if ((SECONDS > wait)); then exit 1; fi
  sleep 5
done
read -r address role <<< "$facts"
# A second agent on the rendezvous node only connects.
if (exec 3<> "/dev/tcp/$address/${RENDEZVOUS##*:}") 2> /dev/null; then role="is_host=0,"; fi

exec python -m torch.distributed.run \
  --nnodes "$NODES" \
  --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  --rdzv-backend c10d \
  --rdzv-endpoint "$RENDEZVOUS" \
  --rdzv-id "${JOB_ID:-syncnorm}" \
  --rdzv-conf "${role}read_timeout=$wait,join_timeout=$wait" \
  --local-addr "$address" \
  --max-restarts "${MAX_RESTARTS:-3}" \
  "$@"
