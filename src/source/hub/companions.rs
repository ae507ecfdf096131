//! Tells a repository's main models from the GGUF files that go with them, by the names that publishers give those.

use std::sync::LazyLock;

use regex::Regex;

const PROJECTOR_WORDS: [&str; 2] = ["mmproj", "projector"];
/// These mark the drafts of speculative decoding.
const DRAFT_WORDS: [&str; 6] = ["mtp", "draft", "drafter", "eagle3", "dflash", "dspark"];
const ADAPTER_WORDS: [&str; 5] = ["lora", "loras", "qlora", "adapter", "adapters"];

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c: char| !c.is_alphanumeric())
}

fn has_word(name: &str, word: &str) -> bool {
    words(name).any(|own| own.eq_ignore_ascii_case(word))
}

fn starts_with_word(name: &str, word: &str) -> bool {
    words(name).next().is_some_and(|own| own.eq_ignore_ascii_case(word))
}

/// A model that was quantized with an importance matrix often says so too, as in `a-IQ2_M-imatrix.gguf`.
fn is_importance_matrix(path: &str) -> bool {
    static QUANTIZED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[-._/]([it]?q[1-8]|mxfp4)").expect("the pattern is valid"));
    let path = path.to_lowercase();
    let file = path.rsplit('/').next().unwrap_or_default();
    file.starts_with("imatrix")
        || file.ends_with(".imatrix.gguf")
        || (has_word(&path, "imatrix") && !QUANTIZED.is_match(&path))
}

/// Whether the path alone shows that this is no main model. `model` is the repository's name, without its owner.
fn is_companion(path: &str, model: &str) -> bool {
    let is_projector = PROJECTOR_WORDS.iter().any(|word| has_word(path, word));
    let is_draft = DRAFT_WORDS
        .iter()
        .any(|word| !starts_with_word(model, word) && path.split('/').any(|part| starts_with_word(part, word)));
    is_projector || is_draft || is_importance_matrix(path)
}

/// Those of a repository's GGUF `files` that are not a projector, an importance matrix, a draft or an adapter.
pub(super) fn main_models<'a>(files: &'a [String], model: &str) -> Vec<&'a String> {
    let mut models: Vec<&String> = files.iter().filter(|path| !is_companion(path, model)).collect();
    // A word that every file has says what the repository is for: a model with its MTP layer built in, or an adapter.
    let mut marks = [DRAFT_WORDS.as_slice(), &ADAPTER_WORDS].concat();
    marks.retain(|word| !models.iter().all(|path| has_word(path, word)));
    models.retain(|path| !marks.iter().any(|word| has_word(path, word)));
    models
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_models(model: &str, models: &[&str], companions: &[&str]) {
        let files: Vec<String> = models.iter().chain(companions).map(|&name| name.into()).collect();
        assert_eq!(main_models(&files, model), models);
    }

    #[test]
    fn what_goes_with_a_model_is_not_one() {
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
