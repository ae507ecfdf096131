//! Parses the words after SOURCE, whose meaning depends on how many there are.

use std::path::{Path, PathBuf};

use ggmill::quantize::{FileType, Target};

/// Holds `[OUTPUT] TYPE [THREADS]`, as llama-quantize takes them.
pub(super) struct Positional {
    pub output: Option<PathBuf>,
    pub targets: Vec<Target>,
    pub threads: Option<i32>,
}

/// Tells whether `word` ends in `.gguf`, in any case.
fn is_gguf(word: &Path) -> bool {
    word.extension()
        .is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"))
}

/// Tells whether `word` is a file type, or several that are separated by commas.
fn names_types(word: &Path) -> bool {
    word.to_string_lossy().split(',').all(FileType::is_named_by)
}

impl Positional {
    /// Parses the `words` after SOURCE. `sizes` are the targets that flags gave, which take the place of TYPE.
    pub fn new(words: &[PathBuf], sizes: Vec<Target>) -> Result<Self, String> {
        let parsed = if sizes.is_empty() {
            Self::with_types(words)?
        } else if words.len() > 1 || words.iter().any(|word| names_types(word)) {
            return Err("a target takes the place of TYPE; expected SOURCE [OUTPUT]".into());
        } else {
            Self {
                output: words.first().cloned(),
                targets: sizes,
                threads: None,
            }
        };
        for (index, target) in parsed.targets.iter().enumerate() {
            if parsed.targets[..index].contains(target) {
                return Err(format!("{target} is given twice"));
            }
        }
        if parsed.targets.len() > 1 && parsed.output.as_deref().is_some_and(is_gguf) {
            return Err("several types or targets make several files, so OUTPUT must be a folder".into());
        }
        Ok(parsed)
    }

    /// Parses `[OUTPUT] TYPE [THREADS]`. Any further word, as from a shell's `*`, is refused.
    fn with_types(words: &[PathBuf]) -> Result<Self, String> {
        // As in llama-quantize, a type's name is never the output's.
        let has_output = words.len() > 1 && !names_types(&words[0]);
        let rest = &words[usize::from(has_output)..];
        if rest.is_empty() || rest.len() > 2 || rest.iter().any(|word| is_gguf(word)) {
            let problem = match words.len() {
                0 | 1 => "TYPE is missing",
                2 => "TYPE is missing, or is not last",
                _ => "too many arguments (of a split model, give only the first shard)",
            };
            return Err(format!(
                "{problem}; expected SOURCE [OUTPUT] TYPE [THREADS], such as in.gguf out.gguf Q4_0"
            ));
        }
        let mut targets = Vec::new();
        for name in rest[0].to_string_lossy().split(',') {
            let file_type = name.trim().parse::<FileType>().map_err(|error| error.to_string())?;
            targets.push(Target::Type(file_type));
        }
        let mut threads = None;
        if let Some(word) = rest.get(1).map(|word| word.to_string_lossy()) {
            let count = word.parse().ok().filter(|&count| count <= 1024);
            threads = Some(count.ok_or_else(|| format!("{word:?} is not a number of threads"))?);
        }
        Ok(Self {
            output: has_output.then(|| words[0].clone()),
            targets,
            threads,
        })
    }
}
