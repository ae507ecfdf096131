#!/bin/sh
# Runs a cargo command for aarch64 on an x86-64 Linux machine, with programs under qemu as the given CPU.
# Usage: tools/arm.sh CPU CARGO_ARGUMENTS...    Installs the toolchain on first use; that needs root and apt.
set -eu
cpu=$1
shift
target=aarch64-unknown-linux-gnu

if ! command -v qemu-aarch64 >/dev/null || ! command -v aarch64-linux-gnu-gcc >/dev/null; then
    apt-get update -qq
    apt-get install --yes -qq qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
fi
toolchain=${GGMILL_PEERS:-$HOME/.cache/ggmill-peers}/arm
if [ ! -e "$toolchain/.ready" ] && ! rustup target add $target 2>/dev/null; then
    micromamba create --yes --quiet --prefix "$toolchain" --channel conda-forge rust=1.94.0 rust-std-$target=1.94.0
    touch "$toolchain/.ready"
fi
[ ! -e "$toolchain/.ready" ] || PATH=$toolchain/bin:$PATH

export GGMILL_TEST_RUNNER="qemu-aarch64 -cpu $cpu -L /usr/aarch64-linux-gnu"
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="$GGMILL_TEST_RUNNER"
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# A folder of its own, since the compiler may be another one.
export CARGO_BUILD_TARGET=$target CARGO_TARGET_DIR=target/arm
exec cargo "$@"
