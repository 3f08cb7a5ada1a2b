#!/usr/bin/env bash
# Sets up the environment and trains the example on this machine, with RANKS ranks (default 2).
# Arguments go to examples/train.py.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh" examples

ranks=${RANKS:-2}
command=(python "$root/examples/train.py" "$@")
visible=$(python -c 'import torch; print(torch.cuda.device_count())')
if [ "$visible" != 0 ] && [ "$ranks" -gt "$visible" ]; then
  command=("$root/launch/share_gpu.sh" "${command[@]}")
fi
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
exec python -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
  --nproc-per-node "$ranks" --no-python "${command[@]}"
