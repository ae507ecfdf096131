//! Flags that several commands share.

use std::path::PathBuf;

use ggmill::cpu::{self, Nodes};
use ggmill::{CacheType, TemplateSource, evaluate};

use crate::failure::{Failure, Result};
use crate::terminal::print_stderr;

/// The flag for the number of threads.
#[derive(clap::Args)]
pub(super) struct Threads {
    /// Threads to use [default: one for each physical core]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(-1..=1024))]
    pub threads: Option<i32>,
}

impl Threads {
    /// Starts the global rayon pool, which all jobs of the program then use. As in llama.cpp, 0 and -1 mean the default.
    pub fn apply(&self) -> Result<()> {
        let count = match self.threads {
            Some(count @ 1..) => (count as usize).min(cpu::max_threads()),
            _ => cpu::default_threads(),
        };
        let built = rayon::ThreadPoolBuilder::new().num_threads(count).build_global();
        built.map_err(|error| Failure(format!("cannot start {count} threads: {error}")))
    }
}

/// A text that is given either in a file or on the command line.
#[derive(clap::Args)]
#[group(id = "text", multiple = false)]
pub(super) struct Text {
    /// Read the text from a UTF-8 file; - is standard input
    #[arg(short, long, value_name = "FILE", action = clap::ArgAction::Set)]
    pub file: Vec<PathBuf>,
    /// The text itself
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
}

/// The help for `-f` in a command that scores a text.
pub(super) const DATA_FILE_HELP: &str = "Read a UTF-8 text, or conversations as .jsonl or .json; - is standard input";

/// Changes the flag `-f` so that it can be given several times.
pub(super) fn several_files(file: clap::Arg) -> clap::Arg {
    file.action(clap::ArgAction::Append)
        .help(format!("{DATA_FILE_HELP}. Several files get a column each"))
}

impl Text {
    /// Returns the text, or `None` if neither flag was given.
    pub fn read(&self) -> Result<Option<String>> {
        match self.file.first() {
            Some(path) => Ok(Some(ggmill::text::read_prompt(path)?)),
            None => Ok(self.prompt.clone()),
        }
    }
}

/// The flag that lets an output replace any file.
#[derive(clap::Args)]
pub(super) struct Consent {
    /// Replace an output even if it holds something other than an earlier result of the same job
    #[arg(short, long)]
    pub yes: bool,
}

/// The flags that `validate` and `quantize --validate` share: the gates, and what else is measured and written.
#[derive(clap::Args)]
#[group(id = "validating")]
pub(super) struct Validating {
    /// Exit with 3 if the mean KL divergence is above this
    #[arg(long, value_name = "X", value_parser = non_negative::<f64>)]
    max_kld: Option<f64>,
    /// Exit with 3 if the perplexity, over the base's, is above this
    #[arg(long, value_name = "X", value_parser = non_negative::<f64>)]
    max_ppl_ratio: Option<f64>,
    /// For an embedding model, exit with 3 if the mean cosine with the base's embeddings is below this
    #[arg(long, value_name = "X", value_parser = share)]
    min_cosine: Option<f64>,
    /// For an embedding model or a reranker, exit with 3 if it finds less than this share of the base's best matches
    #[arg(long, value_name = "X", value_parser = share)]
    min_agreement: Option<f64>,
    /// Also compare greedy replies to this many prompts, from the conversations or built in
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    replies: Option<u32>,
    /// The most tokens in such a reply [default: 512]
    #[arg(short = 'n', long, visible_alias = "n-predict", value_name = "N", requires = "replies", value_parser = clap::value_parser!(u32).range(1..))]
    predict: Option<u32>,
    /// Also measure each file's speed on this machine, and give its memory for a context of -c tokens
    #[arg(long)]
    speed: bool,
    /// Also write the table to this file as Markdown, ready for a model card
    #[arg(long, value_name = "FILE")]
    markdown_file: Option<PathBuf>,
    /// Also draw size against KL divergence into this SVG file
    #[arg(long, value_name = "FILE.svg", value_parser = svg_path)]
    plot: Option<PathBuf>,
}

/// Parses the value of `--plot`. Insisting on `.svg` keeps a model whose name slipped in here from being replaced.
pub(super) fn svg_path(name: &str) -> Result<PathBuf, &'static str> {
    if !name.to_lowercase().ends_with(".svg") {
        return Err("the plot is an SVG, so its name must end in .svg");
    }
    Ok(name.into())
}

impl Validating {
    /// Sets the library's options for these flags.
    pub fn apply_to(&self, options: &mut evaluate::Options) {
        options.max_kld = self.max_kld;
        options.max_ppl_ratio = self.max_ppl_ratio;
        options.min_cosine = self.min_cosine;
        options.min_agreement = self.min_agreement;
        options.replies = self.replies.unwrap_or(0) as usize;
        if let Some(tokens) = self.predict {
            options.max_reply_tokens = tokens as usize;
        }
        options.speed = self.speed;
        options.markdown_file = self.markdown_file.clone();
        options.plot = self.plot.clone();
    }
}

/// The flags that say which text is scored, and how it is cut into chunks.
#[derive(clap::Args)]
pub(super) struct Scoring {
    #[command(flatten)]
    pub text: Text,
    /// Tokens in a chunk of text, of which the second half is scored, and the most in a conversation [default: 512 for a
    /// chunk, and the model's context up to 8192 for a conversation]
    #[arg(short, long = "ctx-size", value_name = "N", value_parser = clap::value_parser!(u32).range(4..))]
    pub context: Option<u32>,
    /// Score at most this many chunks or conversations [default: all chunks, or 512 conversations from all over the file]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(-1..))]
    pub chunks: Option<i32>,
    /// In plain text, read the spelling of a control token as that token, as for a chat that was rendered beforehand
    #[arg(long, conflicts_with = "no_parse_special")]
    parse_special: bool,
    /// Read it as plain text. Without either flag, text that has the chat template's turn markers is refused
    #[arg(long)]
    no_parse_special: bool,
}

impl Scoring {
    /// Returns whether control tokens are parsed in plain text, or `None` if neither flag says.
    pub fn parse_special(&self) -> Option<bool> {
        if !self.parse_special && !self.no_parse_special {
            return None;
        }
        Some(self.parse_special)
    }

    pub fn options(&self) -> Result<evaluate::Options> {
        if self.chunks == Some(0) {
            return Err(Failure("--chunks must be 1 or more, or -1 for all".into()));
        }
        let mut options = evaluate::Options::default();
        options.text = self.text.prompt.clone();
        options.files = self.text.file.clone();
        options.context = self.context.map_or(options.context, |context| context as usize);
        options.run_context = self.context.map(|context| context as usize);
        options.parse_special = self.parse_special();
        options.chunks = self.chunks.and_then(|chunks| usize::try_from(chunks).ok());
        Ok(options)
    }

    /// Returns the options for a job that by default scores only some chunks, and so must be told to score all.
    pub fn limited_options(&self) -> Result<evaluate::Options> {
        let mut options = self.options()?;
        if self.chunks == Some(-1) {
            options.chunks = Some(i32::MAX as usize);
        }
        Ok(options)
    }

    /// Returns the flags that name files and cut them as words, for a command that is suggested to the user.
    pub fn words(&self) -> Vec<String> {
        let mut words = Vec::new();
        // Standard input has been used up.
        for file in self.text.file.iter().filter(|file| file.as_os_str() != "-") {
            words.extend(["-f".into(), file.display().to_string()]);
        }
        if let Some(tokens) = self.context {
            words.extend(["-c".into(), tokens.to_string()]);
        }
        if let Some(chunks) = self.chunks {
            words.extend(["--chunks".into(), chunks.to_string()]);
        }
        match self.parse_special() {
            Some(true) => words.push("--parse-special".into()),
            Some(false) => words.push("--no-parse-special".into()),
            None => {}
        }
        words
    }
}

/// Parses a finite number that is not negative.
pub(super) fn non_negative<T: std::str::FromStr + Into<f64> + Copy>(text: &str) -> Result<T, &'static str> {
    text.parse()
        .ok()
        .filter(|&number: &T| (0.0..f64::INFINITY).contains(&number.into()))
        .ok_or("expected a number, 0 or more")
}

/// Parses a number from 0 to 1.
fn share(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.0..=1.0).contains(number));
    number.ok_or("expected a number from 0 to 1")
}

/// Makes a parser of numbers in `range`.
pub(super) fn within(range: std::ops::RangeInclusive<f32>) -> impl Fn(&str) -> Result<f32, String> + Clone {
    let (least, most) = range.into_inner();
    move |text| {
        let number = text.parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| match most {
            f32::MAX => format!("expected a number, {least} or more"),
            _ => format!("expected a number from {least} to {most}"),
        })
    }
}

/// Parses a size, in decimal units unless it says otherwise, as llama-gguf-split does: 500M, 2G.
pub(super) fn decimal_size(text: &str) -> Result<u64, &'static str> {
    // A bare number is more likely a forgotten unit than a count of bytes.
    let bytes = parse_size::parse_size(text)
        .ok()
        .filter(|&bytes| bytes > 0 && text.contains(char::is_alphabetic));
    bytes.ok_or("expected a size such as 500M or 2G")
}

/// The types of the key-value cache.
#[derive(clap::Args)]
#[group(id = "cache")]
pub(super) struct Cache {
    /// How the cache holds keys, also as -ctk; q8_0 takes about half the memory
    #[arg(long, value_name = "TYPE", default_value = "f16", ignore_case = true, value_parser = ["f16", "q8_0"])]
    pub cache_type_k: String,
    /// The same for values, also as -ctv
    #[arg(long, value_name = "TYPE", default_value = "f16", ignore_case = true, value_parser = ["f16", "q8_0"])]
    pub cache_type_v: String,
}

impl Cache {
    /// The type of the keys, and that of the values.
    pub fn types(&self) -> [CacheType; 2] {
        [&self.cache_type_k, &self.cache_type_v].map(|name| {
            if name.eq_ignore_ascii_case("f16") {
                CacheType::F16
            } else {
                CacheType::Q8_0
            }
        })
    }
}

/// The flags that give a chat template in place of the model's.
#[derive(clap::Args)]
#[group(id = "template", multiple = false)]
pub(super) struct Template {
    /// Replace the chat template by the one in this Jinja file, or in a JSON file such as tokenizer_config.json
    #[arg(long, value_name = "FILE")]
    pub chat_template_file: Option<PathBuf>,
    /// Replace it by a built-in one
    #[arg(long, value_name = "NAME", value_parser = TemplateSource::built_in_names())]
    chat_template: Option<String>,
}

impl Template {
    pub fn source(&self) -> Option<TemplateSource> {
        let file = self.chat_template_file.clone().map(TemplateSource::File);
        file.or(self.chat_template.clone().map(TemplateSource::BuiltIn))
    }
}

/// The flags for threads and NUMA nodes, in a command that runs a model.
#[derive(clap::Args)]
pub(super) struct Compute {
    #[command(flatten)]
    pub threads: Threads,
    #[command(flatten)]
    pub numa: Numa,
}

impl Compute {
    /// Starts the threads, and returns the NUMA nodes that the job is to be run on.
    pub fn apply(&self) -> Result<Nodes> {
        self.threads.apply()?;
        self.numa.nodes(rayon::current_num_threads())
    }
}

/// The flags that spread a model over NUMA nodes.
#[derive(clap::Args)]
#[group(id = "placement")]
pub(super) struct Numa {
    /// With tp, each NUMA node's pinned threads own a share of every matrix, placed in that node's memory
    #[arg(long, value_name = "MODE", default_value = "none", value_parser = ["none", "tp"])]
    numa: String,
    /// How many nodes `--numa tp` uses [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    nodes: Option<u16>,
    /// Show which CPUs and rows each node has
    #[arg(long)]
    print_binding: bool,
}

impl Numa {
    /// The nodes that the flags ask for. With `--print-binding`, it shows where so many `threads` would be pinned.
    pub fn nodes(&self, threads: usize) -> Result<Nodes> {
        let nodes = match (self.numa.as_str(), self.nodes) {
            ("tp", count) => Nodes::first(count.map(usize::from))?,
            (_, Some(2..)) => return Err(Failure("--nodes above 1 needs --numa tp".into())),
            _ => Nodes::default(),
        };
        if self.print_binding {
            let binding = nodes.binding(threads);
            if binding.is_empty() {
                print_stderr("no thread is pinned, and the system places all memory");
            }
            for (index, node) in binding.iter().enumerate() {
                print_stderr(&format!(
                    "node {}: a thread on each of the CPUs {:?}; part {} of {} of every matrix's rows",
                    node.id,
                    node.cpus,
                    index + 1,
                    binding.len()
                ));
            }
        }
        Ok(nodes)
    }
}
