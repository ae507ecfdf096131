//! Helpers for all the integration tests. A [`Sandbox`] is a temporary folder in which a test writes toy models (tiny
//! checkpoints with seeded random weights), runs `ggmill`, and examines the results.

use std::path::PathBuf;
use std::process::Command;

use ggmill::gguf::{Gguf, Value};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use crate::toy;

/// A temporary working directory for `ggmill`, removed on drop. Its methods take file names relative to it.
pub struct Sandbox(tempfile::TempDir);

/// One tensor of a safetensors file, as its name, dtype, shape and bytes.
pub type Stored = (String, Dtype, Vec<usize>, Vec<u8>);

/// The exit status, standard output and standard error of a finished process.
pub struct Output {
    /// The exit status, or -1 if a signal ended the process.
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Output {
    /// Runs `command` to its end and captures its output.
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).expect("output is UTF-8");
        Self {
            status: output.status.code().unwrap_or(-1),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    /// Parses standard output as JSON.
    pub fn json(&self) -> Json {
        serde_json::from_str(&self.out).unwrap()
    }
}

/// Reads a JSON file of expected values from `testdata/golden`. They come from llama.cpp and other references.
pub fn golden(name: &str) -> Json {
    serde_json::from_slice(&std::fs::read(format!("testdata/golden/{name}")).unwrap()).unwrap()
}

/// Returns the SHA-256 digest of `bytes` in hexadecimal.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Decodes little-endian F32 values.
pub fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

/// Returns config settings that make a toy's row lengths multiples of 256, as the K-quants require.
pub fn wide() -> Json {
    json!({"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "moe_intermediate_size": 256})
}

/// Asserts that `text` contains each of `parts`. A `/` in a part also matches the system's path separator.
#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    let with_slashes = text.replace(std::path::MAIN_SEPARATOR, "/");
    for part in parts {
        assert!(
            text.contains(part) || with_slashes.contains(part),
            "expected {part:?} in:\n{text}"
        );
    }
}

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Creates a sandbox with the checkpoint folder `toy` and its conversion `toy.gguf`. The arguments are those of
    /// [`Self::checkpoint`].
    pub fn with(config: &str, settings: Json) -> Self {
        let sandbox = Self::new();
        sandbox.checkpoint("toy", config, settings);
        sandbox.ok("convert toy -o toy.gguf");
        sandbox
    }

    /// Creates a sandbox with the default Llama toy, as `toy` and `toy.gguf`.
    pub fn llama() -> Self {
        Self::with("llama", json!({}))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn remove(&self, name: &str) {
        std::fs::remove_file(self.path(name)).unwrap();
    }

    /// Copies the adapter `testdata/golden/fine_tunes/{name}` into `folder`.
    pub fn copy_adapter(&self, name: &str, folder: &str) {
        self.copy_golden_folder(&format!("fine_tunes/{name}"), folder);
    }

    /// Writes `adapter`, a LoRA adapter for `toy` that adds 0.5 to each weight of `modules`, which have the shape given.
    pub fn constant_adapter(&self, modules: &[String], [rows, columns]: [usize; 2]) {
        std::fs::create_dir(self.path("adapter")).unwrap();
        let config = serde_json::json!({
            "peft_type": "LORA", "r": 1, "lora_alpha": 2, "target_modules": ["q_proj", "k_proj"], "base_model_name_or_path": "toy"
        });
        self.write("adapter/adapter_config.json", config.to_string());
        let mut factors = Vec::new();
        for module in modules {
            for (factor, shape) in [("A", [1, columns]), ("B", [rows, 1])] {
                let name = format!("base_model.model.{module}.lora_{factor}.weight");
                let bytes = 0.5f32.to_le_bytes().repeat(shape[0] * shape[1]);
                factors.push((name, safetensors::Dtype::F32, shape.to_vec(), bytes));
            }
        }
        self.store("adapter/adapter_model.safetensors", &factors);
    }

    /// Copies the files and folders in `testdata/golden/{name}` into `folder`.
    pub fn copy_golden_folder(&self, name: &str, folder: &str) {
        std::fs::create_dir_all(self.path(folder)).unwrap();
        for entry in std::fs::read_dir(format!("testdata/golden/{name}")).unwrap().flatten() {
            let entry_name = entry.file_name().into_string().unwrap();
            if entry.path().is_dir() {
                self.copy_golden_folder(&format!("{name}/{entry_name}"), &format!("{folder}/{entry_name}"));
            } else {
                std::fs::copy(entry.path(), self.path(folder).join(entry_name)).unwrap();
            }
        }
    }

    /// Measures a model's perplexity on the first two chunks of the built-in text, of `context` tokens each.
    #[track_caller]
    pub fn perplexity(&self, model: &str, context: usize) -> f64 {
        self.write("text.txt", &include_str!("../../src/evaluate/built_in.txt")[..2000]);
        let report = self.ok(&format!(
            "perplexity -f text.txt -c {context} --chunks 2 --json -m {model}"
        ));
        report.json()["perplexity"].as_f64().unwrap()
    }

    /// Asserts that the perplexity is within 0.1% of `expected`, on the chunks that `tools/fine_tunes.py` scores.
    /// `model` may have flags after it.
    #[track_caller]
    pub fn assert_perplexity(&self, model: &str, expected: &Json) {
        let ratio = self.perplexity(model, 128) / expected.as_f64().unwrap();
        assert!((ratio - 1.0).abs() < 1e-3, "{model}: {ratio} times {expected}");
    }

    /// Returns the model's token ids for the text that `tools/fine_tunes.py` encodes with transformers.
    pub fn ids(&self, model: &str) -> Json {
        self.write("text.txt", "the<|im_end|>a<tool>b<think>the end");
        self.ok(&format!("tokenize -f text.txt --ids -m {model}")).json()
    }

    /// Converts `toy` again, asserts that the result equals `toy.gguf`, and returns standard error.
    #[track_caller]
    pub fn converts_as_before(&self) -> String {
        let notes = self.ok("convert toy -o again.gguf").err;
        assert!(self.read("again.gguf") == self.read("toy.gguf"));
        notes
    }

    /// Copies a file from `testdata/golden` into the sandbox.
    pub fn copy_golden(&self, name: &str) {
        std::fs::copy(format!("testdata/golden/{name}"), self.path(name)).unwrap();
    }

    /// Returns the sorted paths and sizes of the sandbox's top-level entries.
    pub fn listing(&self) -> Vec<(PathBuf, u64)> {
        let entries = std::fs::read_dir(self.0.path()).unwrap().flatten();
        let mut files: Vec<_> = entries
            .map(|entry| (entry.path(), entry.metadata().map_or(0, |metadata| metadata.len())))
            .collect();
        files.sort();
        files
    }

    /// Counts the `.partial` files, which is what ggmill names an output until it is complete.
    pub fn partial_files(&self) -> usize {
        let is_partial = |(path, _): &&(PathBuf, u64)| path.extension().is_some_and(|ending| ending == "partial");
        self.listing().iter().filter(is_partial).count()
    }

    /// Writes a toy into `folder` from `testdata/configs/{config}.json`, whose members `settings` override.
    pub fn checkpoint(&self, folder: &str, config: &str, settings: Json) {
        let mut config = toy::config(config);
        config
            .as_object_mut()
            .unwrap()
            .extend(settings.as_object().unwrap().clone());
        toy::checkpoint::write(&config, &self.path(folder)).unwrap();
    }

    /// Rewrites a JSON file with `change` applied.
    pub fn edit_json(&self, name: &str, change: impl FnOnce(&mut Json)) {
        let mut json = serde_json::from_slice(&self.read(name)).unwrap();
        change(&mut json);
        self.write(name, json.to_string());
    }

    /// Reads the tensors of the checkpoint `toy`.
    pub fn stored(&self) -> Vec<Stored> {
        self.stored_in("toy/model.safetensors")
    }

    /// Reads the tensors of a safetensors file.
    pub fn stored_in(&self, name: &str) -> Vec<Stored> {
        let bytes = self.read(name);
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors
            .into_iter()
            .map(|(name, view)| (name, view.dtype(), view.shape().into(), view.data().into()))
            .collect()
    }

    /// Writes `tensors` as a safetensors file.
    pub fn store(&self, name: &str, tensors: &[Stored]) {
        let views = tensors
            .iter()
            .map(|(name, dtype, shape, bytes)| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
        self.write(name, safetensors::serialize(views, None).unwrap());
    }

    /// Rewrites the tensors of the checkpoint `toy` with `change` applied.
    pub fn edit_stored(&self, change: impl FnOnce(&mut Vec<Stored>)) {
        let mut tensors = self.stored();
        change(&mut tensors);
        self.store("toy/model.safetensors", &tensors);
    }

    pub fn gguf(&self, name: &str) -> Gguf {
        Gguf::open(self.path(name)).unwrap()
    }

    /// Returns a GGUF's metadata value as text, or `None` if it lacks the key.
    pub fn key(&self, file: &str, key: &str) -> Option<String> {
        self.gguf(file).metadata().get(key).map(Value::to_string)
    }

    /// Returns the name of a GGUF tensor's type, such as `Q4_0`.
    pub fn type_of(&self, file: &str, tensor: &str) -> String {
        self.gguf(file)
            .tensors()
            .iter()
            .find(|info| info.name() == tensor)
            .unwrap()
            .tensor_type()
            .to_string()
    }

    /// Returns the name and bytes of each tensor of a GGUF, sorted by name.
    pub fn tensors(&self, file: &str) -> Vec<(String, Vec<u8>)> {
        let gguf = self.gguf(file);
        let mut tensors: Vec<_> = gguf
            .tensors()
            .iter()
            .map(|info| (info.name().into(), gguf.tensor_data(info.name()).unwrap().into()))
            .collect();
        tensors.sort();
        tensors
    }

    /// Builds the argv for ggmill, splitting `arguments` at whitespace. It starts with the emulator in
    /// `GGMILL_TEST_RUNNER`, if the tests run under one.
    pub fn words(arguments: &str) -> Vec<String> {
        let emulator = std::env::var("GGMILL_TEST_RUNNER").unwrap_or_default();
        let words = emulator
            .split_whitespace()
            .chain([env!("CARGO_BIN_EXE_ggmill")])
            .chain(arguments.split_whitespace());
        words.map(String::from).collect()
    }

    /// Prepares a ggmill command that runs in the sandbox, offline and with a Hub cache of its own.
    pub fn command(&self, arguments: &str) -> Command {
        let words = Self::words(arguments);
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .current_dir(self.0.path())
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HUB_CACHE", self.path("hub"));
        command
    }

    /// Runs ggmill and returns its output, whatever its exit status.
    pub fn run(&self, arguments: &str) -> Output {
        Output::of(&mut self.command(arguments))
    }

    /// Runs ggmill, asserts that it succeeds, and returns its output.
    #[track_caller]
    pub fn ok(&self, arguments: &str) -> Output {
        let output = self.run(arguments);
        assert_eq!(output.status, 0, "{arguments}: {}{}", output.out, output.err);
        output
    }

    /// Asserts that ggmill exits with `status` and one error that contains all of `parts`, and that no file was
    /// created, removed or resized.
    #[track_caller]
    pub fn refuses(&self, status: i32, arguments: &str, parts: &[&str]) {
        let before = self.listing();
        let output = self.run(arguments);
        assert_eq!(output.status, status, "{arguments}: {}", output.err);
        assert_mentions(&output.err, parts);
        assert_eq!(output.err.matches("error:").count(), 1, "{}", output.err);
        assert_eq!(self.listing(), before);
    }
}
