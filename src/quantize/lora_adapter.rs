//! Plans the conversion of a PEFT LoRA adapter to llama.cpp's GGUF adapter format, for `convert` with `adapter_only`.
//!
//! LoRA (Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", arXiv 2106.09685) adds `scale * B * A` to a
//! weight matrix. The input is a base model whose tensors carry such updates as patches. For each patched tensor
//! `NAME`, the output holds `NAME.lora_a` and `NAME.lora_b`. llama.cpp multiplies their product by `alpha / rank`,
//! where `alpha` is one number for the whole file, or by 1 if `alpha` is 0.

use crate::common::error::{Error, InFile, Result};
use crate::gguf::{FileType, Metadata};
use crate::source::{Change, LowRank, Patch, Source, Tensor};
use crate::write::{OutputTensor, Plan};

/// The value of `adapter.lora.alpha` that makes llama.cpp apply no scale. The scales are then multiplied into B.
const NO_ALPHA: f32 = 0.0;
/// Two matrices share an alpha if theirs differ by at most this fraction.
const ALPHA_TOLERANCE: f32 = 1e-6;

/// One LoRA update of one matrix.
struct Update<'a> {
    /// The first row of that matrix within its tensor, which tells which expert it is.
    first_row: usize,
    /// The matrices A and B.
    factors: &'a LowRank,
    /// The factor of `B * A`, which is the adapter's own scale times the strength that the user gave it.
    scale: f32,
}

/// A tensor of the base model, with its LoRA updates. There are several if it has experts or several adapters.
struct AdaptedTensor<'a> {
    base: &'a Tensor,
    updates: Vec<Update<'a>>,
}

/// Returns whether [`plan`] has to read the base model's weights. It does if the adapter holds a full copy of a tensor,
/// since such a copy can be left out only if it equals the base's.
pub(crate) fn needs_base_weights(source: &Source) -> bool {
    source
        .tensors
        .iter()
        .flat_map(|tensor| &tensor.patches)
        .any(|patch| matches!(patch.change, Change::Replace(_)))
}

/// Plans a GGUF adapter that holds the LoRA updates of `source`, with its tensors in `file_type`.
pub(crate) fn plan(source: &Source, file_type: FileType) -> Result<Plan> {
    let adapted = adapted_tensors(source).in_file(&source.path)?;
    if adapted.is_empty() {
        return Err(Error::file(
            &source.path,
            "it is not an adapter, and none was given for it",
        ));
    }
    if source.was_untied {
        let problem = "it changes the embedding or the output matrix of a model in which the two are one, which llama.cpp's \
            adapters cannot do; merge it into the model instead";
        return Err(Error::file(&source.path, problem));
    }
    let (file_type_id, tensor_type) = match file_type.id_and_base() {
        Some((id, ty)) if ty.is_float() => (id, ty),
        _ => {
            let problem = format!("an adapter is written in F32, F16 or BF16, not in {file_type}");
            return Err(Error::Request(problem));
        }
    };

    let alpha = common_alpha(&adapted);
    let architecture = source.metadata.architecture().in_file(&source.path)?;
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", architecture);
    metadata.set("general.type", "adapter");
    if let Some(name) = source.metadata.get("general.name") {
        metadata.set("general.name", name.clone());
    }
    metadata.set("adapter.type", "lora");
    metadata.set("adapter.lora.alpha", alpha);
    metadata.set(FileType::KEY, file_type_id);

    let mut tensors = Vec::new();
    for tensor in &adapted {
        for factor in lora_a_and_b(tensor, alpha) {
            tensors.push(OutputTensor::new(&factor, tensor_type));
        }
    }
    Ok(Plan {
        metadata,
        tensors,
        checks_copies_for_nan: true,
        ..Plan::copy_of(source)
    })
}

/// Lists the tensors of `source` that have LoRA updates. Fails if an adapter changes any tensor in another way.
fn adapted_tensors(source: &Source) -> Result<Vec<AdaptedTensor<'_>>, String> {
    let mut adapted = Vec::new();
    for base in &source.tensors {
        let mut updates = Vec::new();
        for patch in &base.patches {
            if let Some(factors) = lora_factors(base, patch)? {
                updates.push(Update {
                    first_row: patch.rows.start,
                    factors,
                    scale: patch.strength * factors.scale,
                });
            }
        }
        if !updates.is_empty() {
            adapted.push(AdaptedTensor { base, updates });
        }
    }
    Ok(adapted)
}

/// Returns the LoRA matrices of a patch of `tensor`, or `None` if the patch changes nothing. Fails for any other kind
/// of patch, which a GGUF adapter cannot express.
fn lora_factors<'a>(tensor: &Tensor, patch: &'a Patch) -> Result<Option<&'a LowRank>, String> {
    let unsupported = match &patch.change {
        Change::Add(_) if tensor.name.ends_with(".bias") => "changes to biases",
        Change::Add(factors) => return Ok(Some(factors)),
        // PEFT saves the whole embedding beside any LoRA for it, even if the embedding itself is unchanged.
        Change::Replace(replacement) if has_same_values(replacement, &tensor.unpatched()) => return Ok(None),
        Change::DoraRows(..) | Change::DoraColumns(..) => "DoRA",
        Change::Replace(_) | Change::Resize | Change::ReplaceRows(..) => "saved modules or trained tokens",
    };
    Err(format!(
        "a GGUF adapter cannot hold {unsupported}, which this has for {}; merge it into the model instead",
        tensor.name
    ))
}

fn has_same_values(a: &Tensor, b: &Tensor) -> bool {
    a.value_chunks().flatten().eq(b.value_chunks().flatten())
}

/// Returns the `adapter.lora.alpha` that gives every tensor its scale, or [`NO_ALPHA`] if no single value does.
fn common_alpha(adapted: &[AdaptedTensor]) -> f32 {
    let mut alphas = adapted.iter().map(|tensor| match &tensor.updates[..] {
        [update] => update.scale * update.factors.rank() as f32,
        _ => NO_ALPHA,
    });
    let first = alphas.next().unwrap_or(NO_ALPHA);
    if alphas.all(|alpha| (alpha - first).abs() <= ALPHA_TOLERANCE * first.abs()) {
        first
    } else {
        NO_ALPHA
    }
}

/// Builds the tensors `lora_a` and `lora_b` for one base tensor of `rows` outputs and `columns` inputs.
///
/// In PyTorch's order of dimensions, A is `[experts, rank, columns]` and B is `[experts, rows, rank]`. Several updates
/// of one matrix are concatenated along the rank. An expert with a lower rank, or with no update, is padded with zeros.
fn lora_a_and_b(adapted: &AdaptedTensor, alpha: f32) -> [Tensor; 2] {
    let base = adapted.base;
    let (columns, rows) = (base.row_len(), base.matrix_rows());
    let expert_count = base.row_count() / rows;

    // For each expert, this is the total rank of those of its updates that have not been copied yet.
    let mut remaining_ranks = vec![0; expert_count];
    for update in &adapted.updates {
        remaining_ranks[update.first_row / rows] += update.factors.rank();
    }
    let rank = remaining_ranks.iter().copied().max().unwrap_or(0);

    let mut a = vec![0.0; expert_count * rank * columns];
    let mut b = vec![0.0; expert_count * rows * rank];
    for update in &adapted.updates {
        let expert = update.first_row / rows;
        let update_rank = update.factors.rank();
        remaining_ranks[expert] -= update_rank;
        let rank_offset = remaining_ranks[expert];

        let a_rows = &mut a[(expert * rank + rank_offset) * columns..][..update_rank * columns];
        update.factors.right.decode_rows(0..update_rank, a_rows);

        let b_scale = if alpha == NO_ALPHA { update.scale } else { 1.0 };
        let update_b = update.factors.left(0..rows, b_scale);
        let b_rows = b[expert * rows * rank..].chunks_exact_mut(rank);
        for (b_row, update_row) in b_rows.zip(update_b.chunks_exact(update_rank)) {
            b_row[rank_offset..][..update_rank].copy_from_slice(update_row);
        }
    }

    // These shapes are in GGUF's order, which has the row length first.
    let to_tensor = |suffix: &str, matrix_shape: [usize; 2], values: &[f32]| {
        let mut shape = matrix_shape.to_vec();
        if expert_count > 1 {
            shape.push(expert_count);
        }
        Tensor::from_values(&format!("{}.{suffix}", base.name), &shape, values, base.file.clone())
    };
    if base.name == "token_embd.weight" {
        // llama.cpp looks a token's row up in `lora_a`, so for the embedding the two matrices trade places.
        return [
            to_tensor("lora_a", [rank, rows], &b),
            to_tensor("lora_b", [columns, rank], &a).transposed(),
        ];
    }
    [
        to_tensor("lora_a", [columns, rank], &a),
        to_tensor("lora_b", [rank, rows], &b),
    ]
}
