#!/bin/sh
# Installs ggmill from the output of `cargo package`, with no network code, and does the main job with it elsewhere.
set -eu
root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

rm -f target/package/ggmill-*.crate
cargo package --locked --allow-dirty --no-verify
tar -xf target/package/ggmill-*.crate -C "$scratch"
target/release/examples/toy testdata/configs/llama.json "$scratch/toy"
cd "$scratch"
# Sharing the build folder spares building the dependencies again.
cargo install --locked --no-default-features --path ggmill-* --root . --target-dir "$root/target"

bin/ggmill quantize --validate --max-kld 0.5 toy toy.gguf Q4_0
HF_HUB_OFFLINE=0 HF_HUB_CACHE=hub bin/ggmill inspect owner/model 2>&1 | grep 'built without network code'
