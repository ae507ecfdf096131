//! The descriptions of the supported model families, with one file for each family or for a few close relatives.
//!
//! Each file defines [`Family`](super::Family) constants. To add a family, write such a file and list it in [`ALL`].

mod ernie;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod maple;
mod mistral3;
mod phi3;
mod qwen;
mod qwen35;
mod qwen3vl;
mod smollm3;
mod spark;

pub(super) use qwen3vl::deepstack_layers;

/// Every supported family, in the order in which error messages list them.
pub(super) const ALL: &[super::Family] = &[
    llama::LLAMA,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen3vl::QWEN3VL,
    qwen3vl::QWEN3VL_MOE,
    qwen35::QWEN35,
    qwen35::QWEN35_MOE,
    ernie::ERNIE,
    ernie::ERNIE_MOE,
    maple::MAPLE,
    spark::SPARK,
    gemma3::GEMMA3,
    gemma3::GEMMA_EMBEDDING,
    gemma4::GEMMA4,
    gpt_oss::GPT_OSS,
    mistral3::MISTRAL3,
    phi3::PHI3,
    lfm2::LFM2,
    granite::GRANITE,
    smollm3::SMOLLM3,
];
