#!/usr/bin/env bash
# Runs every kernel form under compute-sanitizer. Needs a GPU and an environment with the tests.
set -euo pipefail
cd "$(dirname "$0")/.."

# torch's allocator hands out parts of large blocks, which hides overruns.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 PYTHONPATH=.:tests/support${PYTHONPATH:+:$PYTHONPATH}

for tool in ${TOOLS:-memcheck racecheck initcheck}; do
  # initcheck must see torch's kernels too, to know which memory they have written.
  only_ours=(--kernel-name kns=syncnorm)
  if [ "$tool" = initcheck ]; then only_ours=(); fi
  compute-sanitizer --tool "$tool" --error-exitcode 1 "${only_ours[@]}" python tests/support/kernel_forms.py
done
