#!/usr/bin/env bash
# Runs Memra's GPU tests. Usage: run [--sanitizer TOOL] [FILTER]
set -u
here=$(cd "$(dirname "$0")" && pwd)
suites=(@SUITES@)
sanitizer=@SANITIZER@
filter=@FILTER@
if [ "${1-}" = --sanitizer ]; then
  sanitizer=${2:?--sanitizer needs a tool, such as memcheck}
  shift 2
fi
filter=${1-$filter}

cards=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU ')
if [ "$cards" = 0 ]; then
  echo "gpu-test FAIL: nvidia-smi lists no GPU" >&2
  exit 1
fi
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader

launcher=()
if [ -n "$sanitizer" ]; then
  # Some tests make the driver refuse a call on purpose.
  launcher=(compute-sanitizer --tool "$sanitizer" --error-exitcode 1 --report-api-errors no)
fi
# Tests that start one of the project's binaries find it here.
export MEMRA_BIN_DIR=$here

# Where the tests look for NCCL: on the library path, then in its Python package.
has_nccl() {
  local folder folders
  IFS=: read -ra folders <<<"${LD_LIBRARY_PATH-}"
  folders+=("$(python3 -c 'import nvidia.nccl as n; print(list(n.__path__)[0] + "/lib")' 2>/dev/null)")
  for folder in "${folders[@]}"; do
    [ -e "$folder/libnccl.so.2" ] && return
  done
  PATH=$PATH:/sbin ldconfig -p | grep -q 'libnccl\.so\.2 '
}

ran=0 fallbacks=0 failed=() not_run=()
for suite in "${suites[@]}"; do
  runnable=()
  while read -r name; do
    if [[ $name != *"$filter"* ]]; then
      continue
    elif [[ $name == *gpu_fallback_* && $filter != *fallback* ]]; then
      fallbacks=$((fallbacks + 1))
    elif [[ $name == *two_cards* && $cards -lt 2 ]]; then
      not_run+=("$name (needs two cards)")
    elif [[ $name == *torch* ]] && ! python3 -c 'import torch' 2>/dev/null; then
      not_run+=("$name (needs PyTorch)")
    elif [[ $name == *nccl* ]] && ! has_nccl; then
      not_run+=("$name (needs NCCL)")
    else
      runnable+=("$name")
    fi
  done < <("$here/$suite" --list --format=terse --ignored gpu | sed 's/: test$//')
  [ ${#runnable[@]} = 0 ] && continue
  echo "== $suite"
  ran=$((ran + ${#runnable[@]}))
  # One at a time: a test that captures a graph cannot share a context with one that drains it.
  "${launcher[@]}" "$here/$suite" --quiet --ignored --test-threads=1 --exact "${runnable[@]}" ||
    failed+=("$suite")
done

[ ${#not_run[@]} = 0 ] || printf 'not run: %s\n' "${not_run[@]}"
[ $fallbacks = 0 ] || echo "left out: $fallbacks tests of other machines' paths, which the filter 'fallback' runs"
if [ ${#failed[@]} != 0 ] || [ $ran = 0 ]; then
  echo "gpu-test FAIL: ${failed[*]:-no test matched}"
  exit 1
fi
echo "gpu-test PASS: $ran run, ${#not_run[@]} not run"
