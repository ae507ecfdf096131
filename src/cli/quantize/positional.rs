//! The words after SOURCE, whose meaning depends on how many there are.

use std::path::{Path, PathBuf};

use crate::quantize::FileType;

pub(super) struct Positional {
    pub output: Option<PathBuf>,
    /// Empty if a budget takes their place.
    pub types: Vec<FileType>,
    pub threads: Option<i32>,
    /// Of each file's name, where there is no OUTPUT or it is a folder.
    pub endings: Vec<String>,
}

fn is_gguf(word: &Path) -> bool {
    word.extension().is_some_and(|extension| extension == "gguf")
}

fn names_types(word: &Path) -> bool {
    word.to_string_lossy().split(',').all(FileType::is_named_by)
}

impl Positional {
    /// `budgets` are the endings of those that were given.
    pub fn new(words: &[PathBuf], budgets: Vec<String>) -> Result<Self, String> {
        let split = match words {
            _ if budgets.is_empty() => Self::with_types(words)?,
            _ if words.len() > 1 || words.iter().any(|word| names_types(word)) => {
                return Err("a target takes the place of TYPE; expected SOURCE [OUTPUT]".into());
            }
            _ => Self {
                output: words.first().cloned(),
                types: Vec::new(),
                threads: None,
                endings: budgets,
            },
        };
        let endings = &split.endings;
        if let Some(index) = (0..endings.len()).find(|&index| endings[..index].contains(&endings[index])) {
            return Err(format!("{} is given twice", endings[index]));
        } else if endings.len() > 1 && split.output.as_deref().is_some_and(is_gguf) {
            return Err("several types or targets make several files, so OUTPUT must be a folder".into());
        }
        Ok(split)
    }

    /// Splits `[OUTPUT] TYPE [THREADS]`. Anything more, as from a shell's `*`, is refused.
    fn with_types(words: &[PathBuf]) -> Result<Self, String> {
        let word = |index: usize| words[index].to_string_lossy();
        // As in llama-quantize, a type's name is never the output's.
        let has_output = words.len() > 1 && !names_types(&words[0]);
        let at = usize::from(has_output);
        if words.is_empty() || words[at..].iter().any(|word| is_gguf(word)) || words.len() > at + 2 {
            let problem = match words.len() {
                0 | 1 => "TYPE is missing",
                2 => "TYPE is missing, or is not last",
                _ => "too many arguments (of a split model, give only the first shard)",
            };
            return Err(format!(
                "{problem}; expected SOURCE [OUTPUT] TYPE [THREADS], such as in.gguf out.gguf Q4_0"
            ));
        }
        let types: crate::Result<Vec<FileType>> = word(at).split(',').map(|name| name.trim().parse()).collect();
        let types = types.map_err(|error| error.to_string())?;
        let threads = (words.len() > at + 1).then(|| word(at + 1).parse().ok().filter(|&count| count <= 1024));
        let threads =
            threads.map(|count| count.ok_or_else(|| format!("{:?} is not a number of threads", word(at + 1))));
        Ok(Self {
            output: has_output.then(|| words[0].clone()),
            endings: types.iter().map(FileType::to_string).collect(),
            types,
            threads: threads.transpose()?,
        })
    }
}
