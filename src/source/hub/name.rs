//! Names on the Hub: `owner/name`, then any of `@revision`, and `:QUANT` or `/file.gguf`.

use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use super::companions;
use crate::common::error::{Error, Result};
use crate::common::text;
use crate::source::folder::Folder;

#[derive(Debug, PartialEq)]
pub(in crate::source) struct Name<'a> {
    pub repository: &'a str,
    pub revision: &'a str,
    selection: Selection<'a>,
}

#[derive(Debug, PartialEq)]
enum Selection<'a> {
    All,
    /// The GGUF whose name has this type in it.
    Quantization(&'a str),
    File(&'a str),
}

/// Whether `path` stays within the folder that it is joined to.
pub(super) fn stays_inside(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// The words of a file's name that could be a type: `a-Q4_K_M.gguf` has Q4_K_M, and not Q4_K.
fn has_word(name: &str, word: &str) -> bool {
    let [name, word] = [name, word].map(str::to_uppercase);
    name.match_indices(&word).any(|(at, _)| {
        !name[..at].ends_with(char::is_alphanumeric) && name[at + word.len()..].starts_with(['.', '-', '/'])
    })
}

fn has_checkpoint(folder: &Folder) -> bool {
    let mut names = folder.names_in("").into_iter().map(|name| name.to_lowercase());
    names.any(|name| name.ends_with(".safetensors") || name.ends_with(".bin"))
}

impl<'a> Name<'a> {
    /// `path` as a Hub name, unless it exists or looks like a mistyped path.
    pub fn in_path(path: &'a Path) -> Option<Self> {
        static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
            let word = r"[A-Za-z0-9][A-Za-z0-9_.\-]*";
            let file = r"[^@:]+\.(?i:gguf)";
            // A revision before a file ends at the first slash, unless it is a pull request's.
            let pattern = format!(
                r"^(({word})/({word}))(?:(?:@(refs/pr/[0-9]+|[^@:/]+))?/({file})(?:@([^@:]+))?|(?:@([^@:]+))?(?::({word}))?(?:@([^@:]+))?)$"
            );
            Regex::new(&pattern).expect("the pattern is valid")
        });
        let name = path.to_str().filter(|name| name.contains('/') && !path.exists())?;
        let parts = PATTERN.captures(name)?;
        let part = |index| parts.get(index).map(|part| part.as_str());
        let names_a_file = [".gguf", ".safetensors", ".bin", ".json"]
            .iter()
            .any(|ending| parts[3].to_lowercase().ends_with(ending));
        let revision = [4, 6, 7, 9].into_iter().find_map(part).unwrap_or("main");
        let selection = part(5)
            .map(Selection::File)
            .or(part(8).map(Selection::Quantization))
            .unwrap_or(Selection::All);
        let is_sound = stays_inside(revision) && part(5).is_none_or(stays_inside);
        (is_sound && !names_a_file && !Path::new(&parts[2]).exists()).then_some(Self {
            repository: part(1)?,
            revision,
            selection,
        })
    }

    pub(super) fn key(&self) -> (String, String) {
        (self.repository.into(), self.revision.into())
    }

    pub fn model(&self) -> &'a str {
        self.repository.rsplit('/').next().unwrap_or_default()
    }

    /// The GGUF that is meant, or its first shard. `None` if it is the whole folder.
    pub fn file_in(&self, folder: &Folder) -> Result<Option<String>> {
        let later_shard = Regex::new(r"(?i)-0*([2-9]|[1-9][0-9]+)-of-[0-9]+\.gguf$").expect("the pattern is valid");
        let mut files = folder.names_below("");
        files.retain(|name| name.to_lowercase().ends_with(".gguf") && !later_shard.is_match(name));
        let models = companions::main_models(&files, self.model());
        let matching: Vec<&String> = match self.selection {
            Selection::File(name) if folder.has(name) => return Ok(Some(name.into())),
            // A model that is split is often named without its shard's number.
            Selection::File(name) => {
                let first_shard = format!("{}-00001-of-", &name[..name.len() - ".gguf".len()]);
                files.iter().filter(|own| own.starts_with(&first_shard)).collect()
            }
            Selection::Quantization(ty) => models.iter().copied().filter(|name| has_word(name, ty)).collect(),
            Selection::All if files.is_empty() || has_checkpoint(folder) => return Ok(None),
            Selection::All => models.clone(),
        };
        let passed_over: Vec<&String> = match self.selection {
            Selection::File(_) => Vec::new(),
            Selection::Quantization(ty) => files.iter().filter(|name| has_word(name, ty)).collect(),
            Selection::All => files.iter().collect(),
        };
        let repository = self.repository;
        let problem = match matching[..] {
            [only] => return Ok(Some(only.clone())),
            [] if files.is_empty() => "there is no GGUF file here".into(),
            [] if !passed_over.is_empty() => format!(
                "no main model matches, only what goes with one: {}; to use such a file, name it as {repository}/FILE",
                text::some_of(&passed_over)
            ),
            [] => format!("there is no such file; there are {}", text::some_of(&files)),
            _ => format!(
                "it could be any of {}; name one as {repository}/FILE",
                text::some_of(&matching)
            ),
        };
        let place = if folder.is_local() {
            "in the cache"
        } else {
            "on the Hub"
        };
        Err(Error::file(&folder.given, format!("{place}, {problem}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_name_parses_and_paths_do_not() {
        use Selection::*;
        for (text, revision, selection) in [
            ("mill/toy", "main", All),
            ("mill/toy@v1.0", "v1.0", All),
            ("mill/toy@refs/pr/7", "refs/pr/7", All),
            ("mill/toy:Q4_K_M", "main", Quantization("Q4_K_M")),
            ("mill/toy@abc:q8_0", "abc", Quantization("q8_0")),
            ("mill/toy:Q8_0@abc", "abc", Quantization("Q8_0")),
            ("mill/toy/a/b c.gguf", "main", File("a/b c.gguf")),
            ("mill/toy@refs/pr/7/b.gguf", "refs/pr/7", File("b.gguf")),
            ("mill/toy/b.gguf@dev", "dev", File("b.gguf")),
        ] {
            assert_eq!(
                Name::in_path(text.as_ref()),
                Some(Name {
                    repository: "mill/toy",
                    revision,
                    selection
                }),
                "{text}"
            );
        }
        for path in [
            "toy",
            "mill/toy.gguf",
            "src/toy",
            "./mill/toy",
            "/mill/toy",
            "mill/toy/x",
            "mill/toy@../x",
            "mill/toy/../x.gguf",
        ] {
            assert_eq!(Name::in_path(path.as_ref()), None, "{path}");
        }
    }

    #[test]
    fn a_type_is_a_whole_word_of_a_name() {
        assert!(
            has_word("a-q4_k_m.gguf", "Q4_K_M")
                && has_word("Q8_0/a-00001-of-00002.gguf", "Q8_0")
                && has_word("a_F16.gguf", "f16")
        );
        assert!(
            !has_word("a-Q4_K_M.gguf", "Q4_K")
                && !has_word("a-IQ4_NL.gguf", "Q4_NL")
                && !has_word("a-BF16.gguf", "F16")
        );
    }
}
