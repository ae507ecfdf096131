//! Translates the user's target (a file size, a preset's size, bits per weight, or the memory to run the model) into a
//! limit on the file's bytes, and into the metadata key that records it.

use crate::common::error::{Error, InFile, Result};
use crate::common::text;
use crate::engine::RunSettings;
use crate::gguf::Value;
use crate::quantize::{FileType, Options, Recipe, Target};
use crate::source::Source;
use crate::write::TARGET_KEY_PREFIX;

/// The metadata key and value that record `target` in a file. By them, a job that is run again recognises its earlier
/// output, whatever mix of types that has.
pub(super) fn target_metadata(target: &Target) -> (String, Value) {
    let (name, value) = match target {
        Target::Size(size) => ("size", Value::U64(size.bytes())),
        Target::SizeOf(preset) => ("size_of", Value::from(preset.to_string())),
        Target::BitsPerWeight(bits) => ("bits_per_weight", Value::F64(*bits)),
        Target::Memory(size) => ("memory", Value::U64(size.bytes())),
        Target::Type(_) => unreachable!("a ladder of sizes has no file type"),
    };
    (format!("{TARGET_KEY_PREFIX}{name}"), value)
}

/// The most bytes that a file for `target` may have. A memory target has to leave room for the KV cache and the buffers
/// that `run_settings` imply.
///
/// If the result is below `min_bytes`, the size of the smallest possible file, the error names the smallest target that
/// would work, in the unit that the user chose.
pub(super) fn max_file_bytes(
    target: &Target,
    run_settings: RunSettings,
    source: &Source,
    min_bytes: u64,
) -> Result<u64> {
    let (max_bytes, smallest_target) = match target {
        Target::Size(size) => (size.bytes(), describe_size(min_bytes)),
        Target::SizeOf(preset) => (preset_bytes(source, *preset)?, describe_size(min_bytes)),
        Target::BitsPerWeight(bits) => {
            let bytes_at_one_bit = source.weight_count() as f64 / 8.0;
            // The figure is rounded up, with a byte to spare, so that it is accepted when the user gives it as the
            // target.
            let hundredths = (100.0 * (min_bytes + 1) as f64 / bytes_at_one_bit).ceil();
            let smallest_target = format!("{:.2} bits for each weight", hundredths / 100.0);
            ((bits * bytes_at_one_bit) as u64, smallest_target)
        }
        Target::Memory(size) => {
            let footprint = run_settings.footprint(&source.metadata).in_file(&source.path)?;
            let runtime_bytes = footprint.total();
            let smallest_target = format!(
                "{} of memory, of which {} are the buffers and the cache for {} tokens",
                describe_size(min_bytes.saturating_add(runtime_bytes)),
                text::size(runtime_bytes),
                footprint.context
            );
            (size.bytes().saturating_sub(runtime_bytes), smallest_target)
        }
        Target::Type(_) => unreachable!("a ladder of sizes has no file type"),
    };
    if max_bytes < min_bytes {
        return Err(Error::TargetTooSmall {
            path: source.path.clone(),
            smallest_bytes: min_bytes,
            smallest: smallest_target,
        });
    }
    Ok(max_bytes)
}

/// The size of the file that llama-quantize makes of `source` for `preset`, with no other option.
fn preset_bytes(source: &Source, preset: FileType) -> Result<u64> {
    let options = Options::new(preset).for_recipes(source)?.with_type(preset);
    Recipe::draft(source, &options, &())?.plan.file_bytes(&source.path)
}

/// Gives a size both rounded and exactly.
fn describe_size(bytes: u64) -> String {
    format!("{} ({bytes} bytes)", text::size(bytes))
}
