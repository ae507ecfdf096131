//! Parses the name of a model on the Hugging Face Hub, and picks the GGUF file that it refers to.
//!
//! | Name | Meaning |
//! |---|---|
//! | `owner/name` | The checkpoint or adapter in the repository, or else its only GGUF model |
//! | `owner/name:Q4_K_M` | The GGUF model with that quantization type in its file name |
//! | `owner/name/file.gguf` | That file |
//!
//! Each form may have an `@revision`, either after the repository or at the end.

use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use super::companions;
use crate::common::error::{Error, Result};
use crate::common::text;
use crate::source::folder::Folder;

/// Matches every form of Hub name. A revision before a file ends at the first slash, unless it is a pull request's.
static HUB_NAME: LazyLock<Regex> = LazyLock::new(|| {
    let word = r"[A-Za-z0-9][A-Za-z0-9_.\-]*";
    let pattern = format!(
        r"(?x)
        ^ (?<repository> (?<owner> {word} ) / (?<model> {word} ) )
        (?:
            (?: @ (?<revision_before_file> refs/pr/[0-9]+ | [^@:/]+ ) )?
            / (?<file> [^@:]+ \. (?i:gguf) )
            (?: @ (?<revision_after_file> [^@:]+ ) )?
        |
            (?: @ (?<revision_before_type> [^@:]+ ) )?
            (?: : (?<quantization> {word} ) )?
            (?: @ (?<revision_after_type> [^@:]+ ) )?
        ) $"
    );
    Regex::new(&pattern).expect("the pattern is valid")
});

/// The groups of [`HUB_NAME`] that may hold the revision. The first one that matched counts.
const REVISION_GROUPS: [&str; 4] = [
    "revision_before_file",
    "revision_after_file",
    "revision_before_type",
    "revision_after_type",
];

/// A name such as `models/a.gguf` is far more likely to be a mistyped path than a repository.
const FILE_EXTENSIONS: [&str; 4] = [".gguf", ".safetensors", ".bin", ".json"];

/// A parsed Hub name.
#[derive(Debug, PartialEq)]
pub(in crate::source) struct HubName<'a> {
    /// The repository's id, `owner/name`.
    pub repository: &'a str,
    /// A branch, tag or commit. The default is `main`.
    pub revision: &'a str,
    selection: Selection<'a>,
}

/// Which of a repository's models a name asks for.
#[derive(Debug, PartialEq)]
enum Selection<'a> {
    /// The name gives only the repository.
    Unspecified,
    /// The name asks for the GGUF model with this quantization type in its file name.
    Quantization(&'a str),
    /// The name asks for the GGUF file with this path in the repository.
    File(&'a str),
}

impl<'a> HubName<'a> {
    /// Parses `path` as a Hub name. It returns `None` if the path exists, or if it looks like a mistyped local path.
    pub fn from_path(path: &'a Path) -> Option<Self> {
        let text = path.to_str()?;
        if !text.contains('/') || path.exists() {
            return None;
        }
        let captures = HUB_NAME.captures(text)?;
        let group = |name: &str| captures.name(name).map(|found| found.as_str());

        let revision = REVISION_GROUPS.into_iter().find_map(group).unwrap_or("main");
        if !is_safe_relative_path(revision) || !group("file").is_none_or(is_safe_relative_path) {
            return None;
        }
        let model = captures["model"].to_lowercase();
        let has_file_extension = FILE_EXTENSIONS.iter().any(|extension| model.ends_with(extension));
        let owner_is_local_path = Path::new(&captures["owner"]).exists();
        if has_file_extension || owner_is_local_path {
            return None;
        }

        let selection = if let Some(file) = group("file") {
            Selection::File(file)
        } else if let Some(quantization) = group("quantization") {
            Selection::Quantization(quantization)
        } else {
            Selection::Unspecified
        };
        Some(Self {
            repository: group("repository")?,
            revision,
            selection,
        })
    }

    /// Returns the pair that identifies a snapshot.
    pub(super) fn repository_and_revision(&self) -> (String, String) {
        (self.repository.into(), self.revision.into())
    }

    /// Returns the repository's name without its owner.
    pub fn model_name(&self) -> &'a str {
        self.repository.rsplit('/').next().unwrap_or_default()
    }

    /// Picks the GGUF file that this name refers to, or its first shard, among the files in the repository's `folder`.
    ///
    /// It returns `None` if the name refers to the whole folder, as a checkpoint or an adapter. If no file or more than
    /// one matches, the error lists the choices.
    pub fn select_gguf(&self, folder: &Folder) -> Result<Option<String>> {
        let files = list_gguf_files(folder);
        let mut candidates = companions::main_models(&files, self.model_name());
        // These files match the name too, but may be only companions of a model, such as its vision projector.
        let mut matches_with_companions: Vec<&String> = Vec::new();
        match self.selection {
            Selection::File(name) => {
                if folder.has(name) {
                    return Ok(Some(name.into()));
                }
                // A split model is often named without its shard's number.
                let first_shard = format!("{}-00001-of-", &name[..name.len() - ".gguf".len()]);
                candidates = files.iter().filter(|file| file.starts_with(&first_shard)).collect();
            }
            Selection::Quantization(ty) => {
                candidates.retain(|file| has_quantization(file, ty));
                matches_with_companions = files.iter().filter(|file| has_quantization(file, ty)).collect();
            }
            Selection::Unspecified => {
                if files.is_empty() || has_checkpoint_weights(folder) {
                    return Ok(None);
                }
                matches_with_companions = files.iter().collect();
            }
        }

        let repository = self.repository;
        let problem = match candidates[..] {
            [only] => return Ok(Some(only.clone())),
            [] if files.is_empty() => "there is no GGUF file here".into(),
            [] if !matches_with_companions.is_empty() => format!(
                "no main model matches, only what goes with one: {}; to use such a file, name it as {repository}/FILE",
                text::abbreviated_list(&matches_with_companions)
            ),
            [] => format!("there is no such file; there are {}", text::abbreviated_list(&files)),
            _ => format!(
                "it could be any of {}; name one as {repository}/FILE",
                text::abbreviated_list(&candidates)
            ),
        };
        let place = if folder.is_local() {
            "in the cache"
        } else {
            "on the Hub"
        };
        Err(Error::file(&folder.given_path, format!("{place}, {problem}")))
    }
}

/// Whether `path` has no empty, `.` or `..` component, so that it stays within a folder that it is joined to.
pub(super) fn is_safe_relative_path(path: &str) -> bool {
    path.split('/').all(|component| !["", ".", ".."].contains(&component))
}

/// Lists the GGUF files in a repository. Of a split model, it lists only the first shard.
fn list_gguf_files(folder: &Folder) -> Vec<String> {
    let later_shard = Regex::new(r"(?i)-0*([2-9]|[1-9][0-9]+)-of-[0-9]+\.gguf$").expect("the pattern is valid");
    let mut files = folder.list_nested_files("");
    files.retain(|name| name.to_lowercase().ends_with(".gguf") && !later_shard.is_match(name));
    files
}

/// Whether a file's path has the type `quantization` as a whole word, in any case. So `a-Q4_K_M.gguf` has Q4_K_M, but
/// not Q4_K.
fn has_quantization(path: &str, quantization: &str) -> bool {
    let path = path.to_uppercase();
    let quantization = quantization.to_uppercase();
    path.match_indices(&quantization).any(|(start, _)| {
        let before = &path[..start];
        let after = &path[start + quantization.len()..];
        !before.ends_with(char::is_alphanumeric) && after.starts_with(['.', '-', '/'])
    })
}

/// Whether the top level of a repository has weights in a checkpoint's formats.
fn has_checkpoint_weights(folder: &Folder) -> bool {
    folder.list_files("").iter().any(|name| {
        let name = name.to_lowercase();
        name.ends_with(".safetensors") || name.ends_with(".bin")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_name_parses_and_paths_do_not() {
        use Selection::{File, Quantization, Unspecified};
        for (text, revision, selection) in [
            ("mill/toy", "main", Unspecified),
            ("mill/toy@v1.0", "v1.0", Unspecified),
            ("mill/toy@refs/pr/7", "refs/pr/7", Unspecified),
            ("mill/toy:Q4_K_M", "main", Quantization("Q4_K_M")),
            ("mill/toy@abc:q8_0", "abc", Quantization("q8_0")),
            ("mill/toy:Q8_0@abc", "abc", Quantization("Q8_0")),
            ("mill/toy/a/b c.gguf", "main", File("a/b c.gguf")),
            ("mill/toy@refs/pr/7/b.gguf", "refs/pr/7", File("b.gguf")),
            ("mill/toy/b.gguf@dev", "dev", File("b.gguf")),
        ] {
            assert_eq!(
                HubName::from_path(text.as_ref()),
                Some(HubName {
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
            assert_eq!(HubName::from_path(path.as_ref()), None, "{path}");
        }
    }

    #[test]
    fn a_type_is_a_whole_word_of_a_name() {
        assert!(
            has_quantization("a-q4_k_m.gguf", "Q4_K_M")
                && has_quantization("Q8_0/a-00001-of-00002.gguf", "Q8_0")
                && has_quantization("a_F16.gguf", "f16")
        );
        assert!(
            !has_quantization("a-Q4_K_M.gguf", "Q4_K")
                && !has_quantization("a-IQ4_NL.gguf", "Q4_NL")
                && !has_quantization("a-BF16.gguf", "F16")
        );
    }
}
