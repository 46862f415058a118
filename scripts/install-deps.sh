#!/usr/bin/env bash
# Installs whatever is missing from the named groups of packages, on Debian 12,
# Ubuntu 24.04 or later. With nothing missing it needs neither root nor a network.
#
# Usage: scripts/install-deps.sh [build] [cuda] [package] [test] [lint] [fuzz]
set -euo pipefail

source /etc/os-release

# Debian 12's default Boost is too old, and no later release has 1.81.
boost_package=libboost-dev
if [[ ${VERSION_CODENAME:-} == bookworm ]]; then boost_package=libboost1.81-dev; fi

declare -A packages=(
  [build]="ccache cmake g++ ninja-build pkg-config
           libabsl-dev $boost_package libcli11-dev libcurl4-openssl-dev libgmock-dev
           libgrpc++-dev libgtest-dev libpcre2-dev libprotobuf-dev libspdlog-dev libssl-dev
           libsystemd-dev nlohmann-json3-dev prometheus-cpp-dev protobuf-compiler
           protobuf-compiler-grpc python3-venv"
  [package]="dpkg-dev file"
  [test]="python3 python3-venv systemd"
  [lint]="clang-format clang-tidy"
  [fuzz]="clang libclang-rt-dev procps"
)
# NVIDIA offers 13.0, which is the tested version, only for the older releases.
case ${VERSION_CODENAME:-} in
  bookworm | noble) cuda_package=cuda-toolkit-13-0 ;;
  *) cuda_package=cuda-toolkit-13 ;;
esac
nccl_package=libnccl-dev

sudo=
if ((EUID != 0)); then sudo="sudo "; fi

fail() {
  printf '%s\n' "$@" >&2
  exit 1
}

apt_get() {
  ${sudo}env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 "$@"
}

# Prints the packages that are not installed. One that another provides counts
# as installed, as pkg-config does through pkgconf.
missing() {
  comm -23 <(printf '%s\n' "$@" | sort -u) <(
    dpkg-query --show --showformat='${db:Status-Status} ${Package} ${Provides}\n' |
      sed -n 's/^installed //p' | tr -s ', ' '\n' | sort -u
  )
}

install_packages() {
  local wanted
  mapfile -t wanted < <(missing "$@")
  ((${#wanted[@]} > 0)) || return 0
  echo "Installing ${wanted[*]}"
  apt_get update
  apt_get install --yes --no-install-recommends "${wanted[@]}"
}

# Adding a package source is left to the machine's owner.
explain_cuda() {
  local architecture
  architecture=$(uname -m)
  local repository=$ID${VERSION_ID:+${VERSION_ID//./}}/${architecture/aarch64/sbsa}
  local keyring=cuda-keyring_1.1-1_all.deb
  fail "The GPU build needs CUDA 13 and NCCL, and $1 was found. To install them from NVIDIA:" \
    "" \
    "  wget https://developer.download.nvidia.com/compute/cuda/repos/$repository/$keyring &&" \
    "    ${sudo}dpkg -i $keyring && ${sudo}apt-get update && ${sudo}apt-get install $cuda_package $nccl_package" \
    "" \
    "Or set CUDACXX to the path of nvcc and NCCL_ROOT to the folder with NCCL's include and lib," \
    "or build for the CPU with make KDTREE_CUDA=OFF."
}

have_cuda() { "$(dirname "$0")/find-nvcc.sh" >/dev/null; }

have_nccl() {
  local toolkit root
  toolkit=$(dirname "$(realpath "$("$(dirname "$0")/find-nvcc.sh")")")/..
  for root in ${NCCL_ROOT:+"$NCCL_ROOT"} "$toolkit" /usr/local /usr; do
    if [[ -e $root/include/nccl.h ]]; then return 0; fi
  done
  return 1
}

# The distribution's own NCCL is too old for Blackwell.
have_nvidia_packages() { apt-cache show "$cuda_package" &>/dev/null; }

install_cuda() {
  if ! have_cuda && have_nvidia_packages; then install_packages "$cuda_package"; fi
  have_cuda || explain_cuda "no nvcc that new"
  if ! have_nccl && have_nvidia_packages; then install_packages "$nccl_package"; fi
  have_nccl || explain_cuda "no nccl.h"
}

wanted=()
cuda=false
for group in "${@:-build}"; do
  case $group in
    build | package | test | lint | fuzz) wanted+=(${packages[$group]}) ;;
    cuda) cuda=true ;;
    *) fail "Unknown group '$group'. Usage: $0 [build] [cuda] [package] [test] [lint] [fuzz]" ;;
  esac
done

if ! command -v apt-get >/dev/null; then
  fail "This script needs apt. Install the equivalents of these:" "${wanted[*]}" \
    "Then run scripts/install-xgrammar.sh, and build with CMake."
fi
if $cuda; then install_cuda; fi
if ((${#wanted[@]} > 0)); then install_packages "${wanted[@]}"; fi
if [[ " ${*:-build} " == *" build "* ]]; then "$(dirname "$0")/install-xgrammar.sh"; fi
