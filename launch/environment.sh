# shellcheck shell=bash
# Sourced by train.sh and test.sh. Makes a virtual environment with syncnorm and the extras named
# in $1, and activates it. PYTHON picks the interpreter, and SYNCNORM_VENV the folder (.venv).

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${SYNCNORM_VENV:-$root/.venv}
base=${PYTHON:-python3}
extras=$1

has_torch() { "$1" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; }

if [ ! -x "$venv/bin/python" ]; then
  "$base" -m venv "$venv"
  if has_torch "$base"; then
    # Use that torch. --system-site-packages would not see into another virtual environment.
    packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    "$base" -c '
import site, sys
for path in sys.path:
    if path.endswith("-packages"):
        print(f"import site; site.addsitedir({path!r})")' > "$packages/base-environment.pth"
  fi
fi
export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH

gpus=$({ nvidia-smi -L 2>/dev/null || true; } | grep -c '^GPU' || true)
wanted="$extras $gpus $(cksum < "$root/pyproject.toml")"

if ! grep -qxF "$wanted" "$venv/installed" 2>/dev/null; then
  echo "Installing syncnorm and what it needs into $venv. The first time takes a few minutes." >&2
  if [ "$gpus" = 0 ] && ! has_torch python; then
    # On Linux a plain `torch` is a CUDA build of several gigabytes. Look for a CPU build where
    # pip is set up to look, and then in PyTorch's own index.
    pip install 'torch===2.13.0+cpu' 2>/dev/null ||
      pip install torch --index-url https://download.pytorch.org/whl/cpu
  fi
  has_torch python || pip install torch

  cuda=$(python -W ignore -c 'import torch; print((torch.version.cuda or "").split(".")[0])')
  if [ -n "$cuda" ] && { [ "$gpus" != 0 ] || [ "$extras" = test ]; }; then
    extras+=",cu$cuda"
  elif [ "$extras" = test ] && [ "$(uname)" = Linux ]; then
    extras+=",nvrtc"
  fi
  # Without a network, pip cannot fetch its build tools: then use those that are here.
  pip install --retries 1 -e "${root}[$extras]" ||
    pip install --no-build-isolation -e "${root}[$extras]"
  echo "$wanted" >> "$venv/installed"
fi
