#!/bin/sh
# Tests a wheel on the first GPU, and races Gloo there. python3 must have PyTorch, NumPy, pytest and
# pip. Nothing is built or fetched, and the wheel is installed only in a temporary folder.
set -eu
[ $# = 1 ] && [ -f "$1" ] || { echo "usage: $0 WHEEL" >&2; exit 2; }
here=$(dirname "$(realpath "$0")")
installed=$(mktemp -d)
trap 'rm -rf "$installed"' EXIT
export TEST_DEVICE="${TEST_DEVICE:-cuda}" PYTHONPATH="$installed:$here"

if [ "$TEST_DEVICE" != sim ]; then
    python3 -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no CUDA device")'
fi
python3 -m pip install --quiet --disable-pip-version-check --no-index --no-deps --target "$installed" "$1"
status=0
# With CUDA's default of 8 hardware queues, a stream may wait behind another that a test has stalled.
CUDA_DEVICE_MAX_CONNECTIONS=32 python3 -m pytest "$here" || status=$?
python3 "$here/../../../peers/race_device.py"
exit $status
