#!/bin/sh
# Runs a cargo command for Windows, with programs under Wine, or one that only checks for macOS on Apple silicon.
# Usage: tools/cross.sh windows|macos CARGO_ARGUMENTS...    Installs the toolchain on first use; that needs root and apt.
set -eu
system=$1
shift

toolchain=${GGMILL_PEERS:-$HOME/.cache/ggmill-peers}/cross
if [ ! -e "$toolchain/.ready" ]; then
    micromamba create --yes --quiet --prefix "$toolchain" --channel conda-forge \
        rust=1.94.0 rust-src=1.94.0 rust-std-aarch64-apple-darwin=1.94.0
    touch "$toolchain/.ready"
fi
# A folder of its own, since the compiler may be another one.
export PATH="$toolchain/bin:$PATH" CARGO_TARGET_DIR=target/cross

if [ "$system" = macos ]; then
    # The C code of the TLS library needs Apple's headers. Nothing is linked, so a compiler that does nothing will do.
    export CARGO_BUILD_TARGET=aarch64-apple-darwin CC_aarch64_apple_darwin=true AR_aarch64_apple_darwin=true
    exec cargo "$@"
fi

if ! command -v wine >/dev/null || ! command -v x86_64-w64-mingw32-gcc >/dev/null; then
    apt-get update -qq
    apt-get install --yes -qq --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-posix
fi
export CARGO_BUILD_TARGET=x86_64-pc-windows-gnu CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine
export WINEDEBUG=-all WINEPREFIX="$toolchain/wine"
# Rust's standard library takes random bytes from a DLL that Wine has only since 8.16.
if [ ! -e "$toolchain/bcryptprimitives.dll" ]; then
    x86_64-w64-mingw32-gcc -shared -o "$toolchain/bcryptprimitives.dll" -x c - <<'EOF'
unsigned char SystemFunction036(void *bytes, unsigned long len);
int ProcessPrng(void *bytes, unsigned long long len) { return SystemFunction036(bytes, len); }
EOF
fi
export WINEPATH="Z:$toolchain"
# conda-forge has no standard library for this target, so it is built from its source.
export RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=std,panic_unwind
exec cargo "$@"
