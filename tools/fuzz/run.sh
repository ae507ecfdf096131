#!/bin/sh
# Fuzzes each of the given targets, starting from tiny models of several families and the files of the tests.
# Usage: tools/fuzz/run.sh SECONDS TARGET...    Inputs that it finds, and any that crash, stay in target/fuzz.
set -eu
seconds=$1
shift
work=target/fuzz
for name in gguf imatrix archive adapter journal reply; do mkdir -p $work/seeds/$name; done
ln -sfn gguf $work/seeds/model
cp testdata/golden/*.imatrix.* $work/seeds/imatrix
cp testdata/golden/fine_tunes/*.bin $work/seeds/archive

# Usage: seed CONFIG TYPE WIDTH [SETTINGS]. The smaller a model is, the more of its mutants run in a second.
seed() {
    file=$work/seeds/gguf/$1-$2
    rm -rf $work/toy
    target/release/examples/toy "testdata/configs/$1.json" $work/toy vocab_size=8 num_attention_heads=2 num_key_value_heads=1 \
        head_dim="$3" hidden_size="$3" intermediate_size="$3" moe_intermediate_size="$3" ${4:-}
    target/release/ggmill quantize -qy --force --pure $work/toy "$file" "$2" >/dev/null
}
for config in llama3 qwen2 qwen3moe ernie4_5-moe maple spark2_5; do seed $config F16 8; done
seed gemma4 F16 8 "hidden_size_per_layer_input=4 global_head_dim=16"
for type in Q4_0_4_4 Q4_0_8_8 Q5_1 Q8_0; do seed llama $type 32; done

rm -rf $work/toy
target/release/examples/toy testdata/configs/llama.json $work/toy hidden_size=32 intermediate_size=32 head_dim=8 vocab_size=288
target/release/ggmill convert -qy $work/toy $work/base.gguf >/dev/null
for weights in testdata/golden/fine_tunes/*/adapter_model.safetensors; do
    folder=${weights%/*}
    file=$work/seeds/adapter/${folder##*/}
    { cat "$folder/adapter_config.json" && printf '\0' && cat "$weights"; } >"$file"
    # Only some of them fit this toy, and have a form in GGUF.
    target/release/ggmill convert "$folder" "$file.gguf" --adapter-only --base-model $work/toy >/dev/null 2>&1 || true
done

printf '1<think>a</think><tool_call>{"name":"f","arguments":{"s":"a"}}</tool_call>' >$work/seeds/reply/json
printf '2<tool_call><function=f><parameter=n>1</parameter></function></tool_call>' >$work/seeds/reply/tagged
printf '3<|channel>thought<channel|><|tool_call>call:f{s:<|"|>a<|"|>,n:[1,{}]}<tool_call|>' >$work/seeds/reply/gemma
printf '4{"name":"f","parameters":{}}' >$work/seeds/reply/llama

# cargo-fuzz needs unstable flags.
export RUSTC_BOOTSTRAP=1
cp tools/fuzz/manifest.toml tools/fuzz/Cargo.toml
cp Cargo.lock tools/fuzz
for name; do
    mkdir -p "$work/corpus/$name"
    cargo fuzz run --fuzz-dir tools/fuzz --target-dir $work --codegen-units 16 "$name" \
        "$work/corpus/$name" "$work/seeds/$name/" -- \
        -max_total_time="$seconds" -timeout=20 -malloc_limit_mb=256 -artifact_prefix=$work/
done
