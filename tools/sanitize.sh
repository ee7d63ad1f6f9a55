#!/usr/bin/env bash
# Runs every kernel and strategy, forward and backward, under each tool of compute-sanitizer.
set -uo pipefail
cd "$(dirname "$0")/.."

tests=(python -m pytest -q -p no:cacheprovider -m stress -k sanitized
  tests/norm/kernels/test_sanitized.py tests/convolution/test_convolution_stress.py)
"${tests[@]}" -n 8 || exit 1 # compiles the kernels once

# PyTorch's allocator would hide an overrun inside one of its large blocks.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
# cuda-bindings asks the driver for functions that it may lack, which is not an error of ours.
options=(--error-exitcode 1 --print-limit 5 --report-api-errors no)
jobs=()
for tool in memcheck racecheck synccheck initcheck; do
  (compute-sanitizer --tool "$tool" "${options[@]}" "${tests[@]}" 2>&1 |
    sed "s/^/$tool: /") &
  jobs+=($!)
done
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
exit $status
