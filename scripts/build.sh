#!/usr/bin/env bash
# Usage: build.sh [--dir FOLDER] [--cuda | --no-cuda] [--xpu | --no-xpu] [--mpi] [-j JOBS] [TARGET...]
# Configures FOLDER (default: build) when it needs it, and builds the targets (default: all).
# A folder remembers its options. A new one builds CUDA if this machine has an NVIDIA GPU,
# and the SYCL module if it has an Intel GPU of Xe2 or later, which the xe driver serves.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

dir=$root/build
cuda=
xpu=
mpi=
# Highway and Beast sources take a gigabyte or two each to compile.
jobs=$(awk -v cores="$(nproc)" '/^MemTotal/ { n = int($2 / 2e6) + 1; print n < cores ? n : cores }' \
  /proc/meminfo)
while [[ ${1:-} == -* ]]; do
  case $1 in
    --dir) dir=$(realpath -m "${2:?--dir needs a folder}") && shift ;;
    --cuda) cuda=ON ;;
    --no-cuda) cuda=OFF ;;
    --xpu) xpu=ON ;;
    --no-xpu) xpu=OFF ;;
    --mpi) mpi=ON ;;
    -j) jobs=${2:?-j needs a number} && shift ;;
    -j*) jobs=${1#-j} ;;
    *) fail "unknown option $1; the options are --dir, --[no-]cuda, --[no-]xpu, --mpi and -j" ;;
  esac
  shift
done

has_intel_gpu() { compgen -G '/sys/bus/pci/drivers/xe/*:*' >/dev/null; }

configured=$(cat "$dir/configured.txt" 2>/dev/null || true)
if [[ -z $cuda ]]; then
  if [[ -n $configured ]]; then
    cuda=${configured%% *}
  elif [[ -e /dev/nvidiactl || -e /usr/lib/wsl/lib/libcuda.so.1 ]]; then
    cuda=ON
  else
    cuda=OFF
  fi
fi
if [[ -z $xpu ]]; then
  if [[ -n $configured ]]; then
    [[ $configured == */prefix/sycl-* ]] && xpu=ON || xpu=OFF
  else
    has_intel_gpu && xpu=ON || xpu=OFF
  fi
fi

core=$(prefix_of core)
nvtx=$(prefix_of nvtx)
toolkit=
[[ $cuda == OFF ]] || toolkit=$(prefix_of cuda)
xgrammar=$("$root/scripts/source_package.sh" xgrammar)
[[ -z $mpi && $configured != */mpi-* ]] || mpi=$(prefix_of mpi)
sycl=
ahead= # What the kernels are compiled for now. A driver compiles them for any other device.
if [[ $xpu == ON ]]; then
  sycl=$(prefix_of sycl)
  has_intel_gpu || ahead+=,spir64_x86_64
  for chip in g21 g31; do
    if ocloc ids "bmg-$chip" &>/dev/null; then ahead+=,intel_gpu_bmg_$chip; fi
  done
fi
wanted="$cuda $dir $core $nvtx $toolkit $xgrammar $mpi $sycl $ahead"
if [[ $configured != "$wanted" ]]; then
  rm -f "$dir/configured.txt" "$dir/libplait_xpu.so"
  # Flags and search paths meant for the system's compiler would break the pinned one.
  env -u CFLAGS -u CXXFLAGS -u CUDAFLAGS -u CUDAHOSTCXX -u LDFLAGS -u CMAKE_PREFIX_PATH \
    "$core/bin/cmake" --fresh --log-level=WARNING -S "$root" -B "$dir" -G Ninja \
    --toolchain "$root/cmake/toolchain.cmake" -DPLAIT_CUDA="$cuda" -DPLAIT_XGRAMMAR="$xgrammar" \
    -DPLAIT_CORE_PREFIX="$core" -DPLAIT_CUDA_PREFIX="$toolkit" -DPLAIT_MPI_PREFIX="$mpi" \
    -DPLAIT_SYCL_PREFIX="$sycl" -DPLAIT_SYCL_TARGETS="spir64$ahead" \
    -DPLAIT_NVTX_PREFIX="$nvtx" -DPLAIT_CCACHE_DIR="$cache/ccache" >&2
  echo "$wanted" >"$dir/configured.txt"
fi
"$core/bin/ninja" -C "$dir" -j "$jobs" "$@" >&2
