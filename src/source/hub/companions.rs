//! Separates the main models in a GGUF repository from their companion files, going by the file names alone.
//!
//! Publishers often put a vision projector, an importance matrix, a draft model or a LoRA adapter beside a model, all
//! as `.gguf` files. `name` calls this so that `owner/name:Q8_0` picks the model and not, say, `mmproj-Q8_0.gguf`.

use std::sync::LazyLock;

use regex::Regex;

/// Words that mark the projector of a multimodal model.
const PROJECTOR_WORDS: [&str; 2] = ["mmproj", "projector"];
/// Words that mark a draft model for speculative decoding.
const DRAFT_WORDS: [&str; 6] = ["mtp", "draft", "drafter", "eagle3", "dflash", "dspark"];
/// Words that mark a LoRA adapter.
const ADAPTER_WORDS: [&str; 5] = ["lora", "loras", "qlora", "adapter", "adapters"];

/// Returns those of a repository's GGUF `files` that are not a projector, an importance matrix, a draft model or an
/// adapter. `model_name` is the repository's name without its owner.
pub(super) fn main_models<'a>(files: &'a [String], model_name: &str) -> Vec<&'a String> {
    let mut models: Vec<&String> = files
        .iter()
        .filter(|path| !is_certain_companion(path, model_name))
        .collect();
    // A word that every remaining file has says what the whole repository is, such as an adapter or a model with its
    // multi-token prediction (MTP) layer built in. So only the other words mark a companion.
    let mut companion_words = [DRAFT_WORDS.as_slice(), &ADAPTER_WORDS].concat();
    companion_words.retain(|word| !models.iter().all(|path| has_word(path, word)));
    models.retain(|path| !companion_words.iter().any(|word| has_word(path, word)));
    models
}

/// Whether `path` is a companion whatever else the repository holds.
fn is_certain_companion(path: &str, model_name: &str) -> bool {
    let is_projector = PROJECTOR_WORDS.iter().any(|word| has_word(path, word));
    // A file or folder that starts with a draft word holds a draft, unless the model's own name starts with that word.
    let is_mtp_tensor = DRAFT_WORDS.iter().any(|word| {
        !starts_with_word(model_name, word) && path.split('/').any(|component| starts_with_word(component, word))
    });
    is_projector || is_mtp_tensor || is_importance_matrix(path)
}

/// Whether `path` is an importance matrix. The word "imatrix" is not enough, because a model that was quantized with
/// one often has it too, beside its quantization type, as in `a-IQ2_M-imatrix.gguf`.
fn is_importance_matrix(path: &str) -> bool {
    static QUANTIZATION_TYPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[-._/]([it]?q[1-8]|mxfp4)").expect("the pattern is valid"));
    let path = path.to_lowercase();
    let file_name = path.rsplit('/').next().unwrap_or_default();
    file_name.starts_with("imatrix")
        || file_name.ends_with(".imatrix.gguf")
        || (has_word(&path, "imatrix") && !QUANTIZATION_TYPE.is_match(&path))
}

/// Splits a name at every character that is not a letter or a digit.
fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c: char| !c.is_alphanumeric())
}

fn has_word(name: &str, word: &str) -> bool {
    words(name).any(|found| found.eq_ignore_ascii_case(word))
}

fn starts_with_word(name: &str, word: &str) -> bool {
    words(name).next().is_some_and(|first| first.eq_ignore_ascii_case(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asserts that `models` are picked from a repository called `model` that holds them and the `companions`.
    #[track_caller]
    fn assert_models(model: &str, models: &[&str], companions: &[&str]) {
        let files: Vec<String> = models.iter().chain(companions).map(|&name| name.into()).collect();
        assert_eq!(main_models(&files, model), models);
    }

    #[test]
    fn companion_files_are_not_main_models() {
        let always = [
            "mmproj-F16.gguf",
            "a.mmproj-f16.gguf",
            "a-F16-MMPROJ.GGUF",
            "mmproj/a-F16.gguf",
            "mtp-a-Q8_0.gguf",
            "MTP/a-Q8_0-MTP.gguf",
            "draft/a-Q8_0.gguf",
            "imatrix_a.gguf",
            "a-Q8_0.imatrix.gguf",
            "a-F16-imatrix.gguf",
        ];
        let beside_a_model = [
            "a-Q8_0-MTP.gguf",
            "a-DRAFT-0.5B-Q8_0.gguf",
            "a-eagle3-F16.gguf",
            "a-LoRA-F16.gguf",
            "adapters/pirate-F16.gguf",
        ];
        for companion in always {
            assert_models("a", &[], &[companion]);
        }
        for companion in always.into_iter().chain(beside_a_model) {
            assert_models("a", &["a.Q8_0.gguf"], &[companion]);
        }
    }

    #[test]
    fn a_model_may_have_such_a_word_in_its_own_name() {
        assert_models(
            "a",
            &["a-MTP-Q4_0.gguf", "a-MTP-Q8_0.gguf"],
            &["mmproj-a.gguf", "mtp-a.gguf"],
        );
        assert_models(
            "a",
            &["a-Q8_0.gguf", "a-IQ2_M-imatrix.gguf", "imatrix/a-Q4_0.gguf"],
            &[],
        );
        assert_models("Draft-1B", &["Draft-1B-Q8_0.gguf"], &[]);
        assert_models("a-LoRA", &["a-LoRA-F16.gguf"], &[]);
        assert_models("flora", &["flora-Q8_0.gguf", "a-Q4_0.gguf"], &[]);
    }
}
