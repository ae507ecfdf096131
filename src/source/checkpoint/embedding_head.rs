//! Reads what makes an embedding model or a reranker of a checkpoint.
//!
//! sentence-transformers lists a model's steps in modules.json: the transformer, a pooling, perhaps dense layers, and a
//! normalization. Each has a folder with its settings and weights. A reranker that is a language model has no such list,
//! and is known by its name.

use serde::Deserialize;

use super::tensor_names::check_holds_weights;
use super::tokenizer_files::TOKENIZER_CONFIG;
use super::{OneOrMany, weight_files};
use crate::arch::{Config, DENSE_STEMS, Family, Head, KeyWriter, Pooling, PromptedReranker, file_order};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::Progress;
use crate::gguf::{Value, ValueType};
use crate::source::folder::Folder;
use crate::source::{Source, Tensor};
use crate::tokenizer::{Controls, Tokenizer};

const MODULES: &str = "modules.json";
/// The settings of the transformer's module.
pub(super) const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
const MODEL_CONFIG: &str = "config_sentence_transformers.json";

/// One entry of modules.json.
#[derive(Deserialize)]
struct Module {
    /// The module's folder.
    path: String,
    /// The module's Python class, with its package.
    r#type: String,
}

/// The steps that follow a checkpoint's transformer.
#[derive(Default)]
pub(super) struct Modules {
    pub head: Head,
    /// The weights of the dense layers, under their GGUF names.
    pub tensors: Vec<Tensor>,
}

impl Modules {
    /// Reads the modules in `folder`. A model of this architecture can have either no dense layers, or `dense_layer_count`.
    pub fn read(folder: &Folder, dense_layer_count: usize, progress: &dyn Progress) -> Result<Self> {
        let mut modules = Self::default();
        let list_path = folder.path(MODULES);
        for module in folder.read_json::<Vec<Module>>(MODULES)?.unwrap_or_default() {
            if module.path.contains(['/', '\\', ':']) || module.path.starts_with('.') {
                return Err(Error::file(
                    &list_path,
                    format!("the path {:.80?} is not a folder beside it", module.path),
                ));
            }
            let follows_pooling = modules.head.pooling.is_some();
            match module.r#type.rsplit('.').next().unwrap_or_default() {
                // Every embedding is normalized, and the classifier of a reranker is found without this list.
                "Transformer" | "Normalize" | "LogitScore" => {}
                "Pooling" => modules.head.pooling = Some(read_pooling(folder, &module.path)?),
                "Dense" if follows_pooling && modules.tensors.len() < dense_layer_count => {
                    modules.add_dense(folder, &module.path)?;
                }
                other => {
                    let problem =
                        format!("llama.cpp has no place for its module {other:.40} in a model of this family");
                    return Err(Error::file(&list_path, problem));
                }
            }
        }
        if ![0, dense_layer_count].contains(&modules.tensors.len()) {
            return Err(Error::file(
                &list_path,
                format!("llama.cpp needs either {dense_layer_count} dense layers or none"),
            ));
        }
        if modules.head.pooling.is_some() {
            modules.head.max_tokens = read_max_tokens(folder)?;
            note_default_prompt(folder, progress)?;
        }
        Ok(modules)
    }

    /// Reads the dense layer in the folder `path`. GGUF has neither a bias nor an activation for it.
    fn add_dense(&mut self, folder: &Folder, path: &str) -> Result<()> {
        let config_name = format!("{path}/config.json");
        let config: Config = folder.read_json(&config_name)?.unwrap_or_default();
        let activation: String = config
            .required("activation_function")
            .in_file(&folder.path(&config_name))?;
        let file_names = weight_files::STANDARD_NAMES.map(|name| format!("{path}/{name}"));
        let file_name = file_names
            .iter()
            .find(|name| folder.has(name))
            .unwrap_or(&file_names[0]);
        let tensors = weight_files::read_file(folder, file_name)?;
        let ([weight], true) = (&tensors[..], activation.ends_with(".Identity")) else {
            let problem = "GGUF cannot express a dense layer with a bias or an activation";
            return Err(Error::file(&folder.path(&config_name), problem));
        };
        check_holds_weights(weight)?;
        self.head.dense.push([weight.row_len(), weight.row_count()]);
        self.tensors.push(Tensor {
            name: format!("{}.weight", DENSE_STEMS[self.tensors.len()]),
            ..weight.clone()
        });
        Ok(())
    }
}

/// Reads the pooling's settings in the folder `path`. Older versions have a switch for each mode, and newer ones its name.
fn read_pooling(folder: &Folder, path: &str) -> Result<Pooling> {
    let name = format!("{path}/config.json");
    let Some(config) = folder.read_json::<Config>(&name)? else {
        return Err(Error::file(
            &folder.given_path,
            format!("{MODULES} lists a pooling, but {name:.80} is missing"),
        ));
    };
    let mut modes: Vec<String> = OneOrMany::into_vec(config.optional("pooling_mode").in_file(&folder.path(&name))?);
    for (setting, value) in config.entries() {
        if let Some(mode) = setting.strip_prefix("pooling_mode_")
            && *value == true
        {
            modes.push(mode.into());
        }
    }
    match &*modes.join(" and ") {
        "mean" | "mean_tokens" => Ok(Pooling::Mean),
        "cls" | "cls_token" => Ok(Pooling::Cls),
        "lasttoken" => Ok(Pooling::Last),
        other => Err(Error::file(
            &folder.path(&name),
            format!("GGUF cannot express the pooling mode {other:.80?}"),
        )),
    }
}

/// Reads the length to which sentence-transformers cuts a text. A tokenizer with no limit has a huge number for it.
pub(super) fn read_max_tokens(folder: &Folder) -> Result<Option<usize>> {
    for (name, setting) in [
        (TRANSFORMER_CONFIG, "max_seq_length"),
        (TOKENIZER_CONFIG, "model_max_length"),
    ] {
        let settings: Config = folder.read_json(name)?.unwrap_or_default();
        if let Ok(Some(tokens)) = settings.optional::<u32>(setting) {
            return Ok(Some(tokens as usize));
        }
    }
    Ok(None)
}

/// Tells the user of a prompt that sentence-transformers would put before every text, since GGUF has no key for it.
fn note_default_prompt(folder: &Folder, progress: &dyn Progress) -> Result<()> {
    let settings: serde_json::Value = folder.read_json(MODEL_CONFIG)?.unwrap_or_default();
    if let Some(name) = settings["default_prompt_name"].as_str()
        && let Some(prompt) = settings["prompts"][name].as_str()
        && !prompt.is_empty()
    {
        progress.note(&format!(
            "{}: the original puts {prompt:.200?} before each text, and GGUF cannot say so; put it there yourself",
            folder.path(MODEL_CONFIG).display()
        ));
    }
    Ok(())
}

/// Gives `model`, which has its vocabulary, a classifier if it is one of its family's rerankers. The classifier's rows are
/// those of the two answers in the output matrix.
pub(in crate::source) fn add_prompted_reranker(model: &mut Source, folder: &Folder) -> Result<()> {
    let Ok(family) = model.metadata.architecture().and_then(|name| Family::named(&name)) else {
        return Ok(());
    };
    let Some(reranker) = &family.reranker else {
        return Ok(());
    };
    if Pooling::of(&model.metadata).is_some() || !is_named(model, folder, reranker.name) {
        return Ok(());
    }
    let tokenizer = Tokenizer::new(&model.metadata).in_file(&model.path)?;
    let Some(output) = model.tensor("output.weight").or(model.tensor("token_embd.weight")) else {
        return Ok(());
    };
    let mut rows = Vec::new();
    for answer in reranker.answers {
        let [id] = tokenizer.encode(answer, Controls::AsText)[..] else {
            return Err(Error::file(
                &model.path,
                format!("it is a reranker, but {answer:?} is not one token"),
            ));
        };
        rows.extend(output.values(id as usize..id as usize + 1));
    }
    let mut tensors = model.tensors.clone();
    tensors.push(Tensor::from_values(
        "cls.output.weight",
        &[output.row_len(), 2],
        &rows,
        output.file.clone(),
    ));
    tensors.sort_by_cached_key(|tensor| file_order(&tensor.name));

    let mut metadata = model.metadata.clone();
    let head = Head {
        pooling: Some(Pooling::Rank),
        labels: reranker.answers.map(String::from).into(),
        ..Head::default()
    };
    head.write(&mut KeyWriter::new(&mut metadata, family.name));
    metadata.set(PromptedReranker::TEMPLATE_KEY, reranker.template);
    let mut template_names: Vec<String> = metadata.required("tokenizer.chat_templates").unwrap_or_default();
    template_names.push("rerank".into());
    metadata.set(
        "tokenizer.chat_templates",
        Value::array(ValueType::String, template_names),
    );
    *model = model.with_contents(metadata, tensors)?;
    Ok(())
}

/// Whether `name` is in the model's own name or its base model's, or is a heading of its card.
fn is_named(model: &Source, folder: &Folder, name: &str) -> bool {
    let name = name.to_lowercase();
    let in_key = |key| {
        let value: String = model.metadata.required(key).unwrap_or_default();
        value.to_lowercase().replace([' ', '_'], "-").contains(&name)
    };
    // A card that cannot be read has been reported already.
    let card = folder.read_text("README.md").unwrap_or_default().unwrap_or_default();
    in_key("general.name") || in_key("general.base_model.0.name") || card.to_lowercase().contains(&format!("# {name}"))
}
