#!/bin/sh
# Fuzzes each of the given targets, starting from tiny models of several families and the importance matrices of the tests.
# Usage: tools/fuzz/run.sh SECONDS TARGET...    Inputs that it finds, and any that crash, stay in target/fuzz.
set -eu
seconds=$1
shift
work=target/fuzz
mkdir -p $work/seeds/gguf $work/seeds/imatrix
ln -sfn gguf $work/seeds/model
cp testdata/golden/*.imatrix.* $work/seeds/imatrix
for seed in llama:Q4_0_4_4 mistral:Q8_0 qwen3moe:Q4_0 ernie4_5-moe:Q5_1 maple:Q4_0_8_8 spark2_5:Q4_1 gemma4:IQ4_NL; do
    file=$work/seeds/gguf/${seed%:*}
    rm -rf $work/toy
    target/release/examples/toy "testdata/configs/${seed%:*}.json" $work/toy
    target/release/ggmill quantize --pure $work/toy "$file" "${seed#*:}" >/dev/null 2>&1
    # A template runs in a process of its own, which would take most of each run and show the fuzzer nothing.
    target/release/ggmill edit "$file" --remove tokenizer.chat_template >/dev/null
done

cp tools/fuzz/manifest.toml tools/fuzz/Cargo.toml
cp Cargo.lock tools/fuzz
for name; do
    mkdir -p "$work/corpus/$name"
    cargo +nightly fuzz run --fuzz-dir tools/fuzz --target-dir $work --codegen-units 16 "$name" \
        "$work/corpus/$name" "$work/seeds/$name/" -- \
        -max_total_time="$seconds" -timeout=20 -malloc_limit_mb=256 -artifact_prefix=$work/
done
