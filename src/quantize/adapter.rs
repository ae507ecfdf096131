//! Writes the changes that an adapter makes to a source as llama.cpp's GGUF adapter.

use crate::common::error::{Error, InFile, Result};
use crate::gguf::{FileType, Metadata};
use crate::source::{Change, LowRank, Patch, Source, Tensor};
use crate::write::{Plan, Planned};

/// Whether it takes the base's weights to tell if the adapter can be written.
pub(crate) fn needs_base_weights(source: &Source) -> bool {
    source
        .tensors
        .iter()
        .flat_map(|tensor| &tensor.patches)
        .any(|patch| matches!(patch.change, Change::Replace(_)))
}

/// The patch as a product. `None` if it changes nothing.
fn as_product<'a>(tensor: &Tensor, patch: &'a Patch) -> Result<Option<&'a LowRank>, String> {
    let what = match &patch.change {
        Change::Add(_) if tensor.name.ends_with(".bias") => "changes to biases",
        Change::Add(update) => return Ok(Some(update)),
        // PEFT saves the embedding beside any LoRA for it, changed or not.
        Change::Replace(new)
            if new
                .runs_of_values()
                .flatten()
                .eq(tensor.unpatched().runs_of_values().flatten()) =>
        {
            return Ok(None);
        }
        Change::AddAndSetLengths(..) | Change::AddAndScaleColumns(..) => "DoRA",
        Change::Replace(_) | Change::Resize | Change::ReplaceRows(..) => "saved modules or trained tokens",
    };
    Err(format!(
        "a GGUF adapter cannot hold {what}, which this has for {}; merge it into the model instead",
        tensor.name
    ))
}

/// `lora_a` and `lora_b`, with the latter multiplied by what `alpha` leaves of each patch's scale. Experts of a lower
/// rank, or with no patch, are filled up with zeros.
fn factors(tensor: &Tensor, products: &[(&Patch, &LowRank)], alpha: f32) -> [Tensor; 2] {
    let [columns, rows] = [tensor.row_len(), tensor.matrix_rows()];
    let experts = tensor.row_count() / rows;
    let mut used = vec![0; experts];
    products
        .iter()
        .for_each(|(patch, update)| used[patch.rows.start / rows] += update.rank());
    let rank = used.iter().copied().max().unwrap_or(0);
    let mut a = vec![0.0; experts * rank * columns];
    let mut b = vec![0.0; experts * rows * rank];
    for (patch, update) in products {
        let expert = patch.rows.start / rows;
        used[expert] -= update.rank();
        let first = used[expert];
        update.right.decode_rows(
            0..update.rank(),
            &mut a[(expert * rank + first) * columns..][..update.rank() * columns],
        );
        let factor = if alpha == 0.0 {
            patch.strength * update.scale
        } else {
            1.0
        };
        for (to, from) in b[expert * rows * rank..]
            .chunks_exact_mut(rank)
            .zip(update.left(0..rows, factor).chunks_exact(update.rank()))
        {
            to[first..][..from.len()].copy_from_slice(from);
        }
    }
    let factor = |suffix: &str, shape: [usize; 2], values: &[f32]| {
        let shape = Vec::from_iter(shape.into_iter().chain((experts > 1).then_some(experts)));
        Tensor::from_values(
            &format!("{}.{suffix}", tensor.name),
            &shape,
            values,
            tensor.file.clone(),
        )
    };
    if tensor.name == "token_embd.weight" {
        // llama.cpp looks a token's row up in the first factor.
        return [
            factor("lora_a", [rank, rows], &b),
            factor("lora_b", [columns, rank], &a).transposed(),
        ];
    }
    [
        factor("lora_a", [columns, rank], &a),
        factor("lora_b", [rank, rows], &b),
    ]
}

/// The one `adapter.lora.alpha` that gives every matrix its scale, or 0 if there is none.
fn common_alpha(patched: &[(&Tensor, Vec<(&Patch, &LowRank)>)]) -> f32 {
    let mut alphas = patched.iter().map(|(_, products)| match products[..] {
        [(patch, update)] => patch.strength * update.scale * update.rank() as f32,
        _ => 0.0,
    });
    let first = alphas.next().unwrap_or(0.0);
    if alphas.all(|alpha| (alpha - first).abs() <= 1e-6 * first.abs()) {
        first
    } else {
        0.0
    }
}

pub(crate) fn plan(source: &Source, file_type: FileType) -> Result<Plan> {
    let mut patched = Vec::new();
    for tensor in &source.tensors {
        let products = tensor
            .patches
            .iter()
            .filter_map(|patch| Some(as_product(tensor, patch).transpose()?.map(|update| (&**patch, update))));
        let products = products.collect::<Result<Vec<_>, _>>().in_file(&source.path)?;
        patched.extend((!products.is_empty()).then_some((tensor, products)));
    }
    if patched.is_empty() {
        return Err(Error::file(
            &source.path,
            "it is not an adapter, and none was given for it",
        ));
    } else if source.was_untied {
        let problem = "it changes the embedding or the output matrix of a model in which the two are one, which llama.cpp's \
            adapters cannot do; merge it into the model instead";
        return Err(Error::file(&source.path, problem));
    }
    let (id, ty) = file_type
        .id_and_base()
        .filter(|(_, ty)| ty.is_float())
        .ok_or_else(|| Error::Request(format!("an adapter is written in F32, F16 or BF16, not in {file_type}")))?;

    let alpha = common_alpha(&patched);
    let mut metadata = Metadata::default();
    metadata.set(
        "general.architecture",
        source.metadata.architecture().in_file(&source.path)?,
    );
    metadata.set("general.type", "adapter");
    source
        .metadata
        .get("general.name")
        .into_iter()
        .for_each(|name| metadata.set("general.name", name.clone()));
    metadata.set("adapter.type", "lora");
    metadata.set("adapter.lora.alpha", alpha);
    metadata.set(FileType::KEY, id);
    let tensors = patched
        .iter()
        .flat_map(|(tensor, products)| factors(tensor, products, alpha));
    let tensors = tensors.map(|tensor| Planned::new(&tensor, ty)).collect();
    Ok(Plan {
        metadata,
        tensors,
        checks_copies: true,
        ..Plan::copy_of(source)
    })
}
