//! Makes a command line that was written for llama.cpp work, or say which of its flags does not apply.

use std::ffi::OsString;

use clap::error::ErrorKind;

/// What follows a flag.
#[derive(Clone, Copy)]
enum Takes {
    Nothing,
    Value,
    /// Perhaps on, off or auto, or a number for them.
    Switch,
}

enum Meaning {
    /// The flag with this long name.
    Same(&'static str),
    /// It cannot change a result here, for this reason.
    Idle(Takes, &'static str),
    /// Leaving it out would change the result.
    Missing(&'static str),
}

fn meaning(flag: &str) -> Option<Meaning> {
    use Meaning::{Idle, Missing, Same};
    use Takes::{Nothing, Switch, Value};
    const ON_THE_CPU: &str = "ggmill runs on the CPU";
    const MAPPED: &str = "ggmill always maps the file";
    const ALREADY_SO: &str = "ggmill already behaves so";
    Some(match flag {
        "-np" => Same("parallel"),
        "-sys" => Same("system"),
        "-ctk" => Same("cache-type-k"),
        "-ctv" => Same("cache-type-v"),
        "-rea" => Same("reasoning"),
        "-hf" | "-hfr" | "--hf-repo" => Same("model"),
        "-no-cnv" | "--no-conversation" => Same("raw"),
        "-ngl" | "--n-gpu-layers" | "--gpu-layers" | "-sm" | "--split-mode" | "-ts" | "--tensor-split" | "-mg"
        | "--main-gpu" | "-dev" | "--device" | "-ot" | "--override-tensor" | "-ncmoe" | "--n-cpu-moe" => {
            Idle(Value, ON_THE_CPU)
        }
        "-nkvo" | "--no-kv-offload" | "-cmoe" | "--cpu-moe" => Idle(Nothing, ON_THE_CPU),
        "-fit" | "--fit" => Idle(Switch, ON_THE_CPU),
        "-fa" | "--flash-attn" => Idle(Switch, "attention is always tiled"),
        "-b" | "--batch-size" | "-ub" | "--ubatch-size" => Idle(Value, "ggmill chooses its own batches"),
        "-tb" | "--threads-batch" | "--threads-http" => Idle(Value, "-t sets all threads"),
        "--mlock" | "--mmap" | "--no-mmap" => Idle(Nothing, MAPPED),
        "-co" | "--color" => Idle(Switch, "the output has no colour"),
        "-cb"
        | "--cont-batching"
        | "--no-warmup"
        | "--no-webui"
        | "--no-context-shift"
        | "--no-display-prompt"
        | "--simple-io"
        | "--no-mmproj"
        | "-st"
        | "--single-turn" => Idle(Nothing, ALREADY_SO),
        "-cnv" | "--conversation" | "-i" | "--interactive" | "-if" | "--interactive-first" => Idle(
            Nothing,
            "`ggmill chat` holds a conversation, and `ggmill run` gives one reply",
        ),
        "--no-jinja" => Missing("templates are always Jinja"),
        "--chat-template" => Missing("give the template itself, with --chat-template-file"),
        "-mm" | "--mmproj" | "--image" => Missing("ggmill runs only the text model"),
        "-md" | "--model-draft" => Missing("ggmill has no speculative decoding"),
        "--embedding" | "--embeddings" | "--reranking" => Missing("ggmill computes no embeddings"),
        "--context-shift" | "--keep" => Missing("a reply ends when the context is full"),
        "--grammar" | "--grammar-file" => Missing("only `ggmill serve` constrains a reply, by a JSON schema"),
        "--mirostat" | "--typical" | "--dry-multiplier" | "--xtc-probability" | "--samplers" => {
            Missing("ggmill samples with penalties, top-k, top-p, min-p and temperature")
        }
        "--rope-scaling" | "--rope-scale" | "--rope-freq-base" | "--rope-freq-scale" | "--yarn-orig-ctx" => {
            Missing("RoPE is as the file says; `ggmill edit` changes that")
        }
        "--kl-divergence" | "--kl-divergence-base" => Missing("`ggmill validate` compares two models in one run"),
        _ => return None,
    })
}

/// The command's own flag that is spelt `word`.
fn own_flag<'a>(command: &'a clap::Command, word: &str) -> Option<&'a clap::Arg> {
    command.get_arguments().find(|flag| {
        let longs = flag
            .get_long()
            .into_iter()
            .chain(flag.get_all_aliases().unwrap_or_default());
        let short = flag.get_short().map(|letter| format!("-{letter}"));
        longs
            .map(|long| format!("--{long}"))
            .chain(short)
            .any(|spelling| spelling == word)
    })
}

/// Returns the arguments in this program's spelling, and a note on each that was dropped.
pub(super) fn translate(mut program: clap::Command, arguments: Vec<OsString>) -> (Vec<OsString>, Vec<String>) {
    program.build();
    let Some(command) = arguments.get(1).and_then(|name| program.find_subcommand_mut(name)) else {
        return (arguments, Vec::new());
    };
    let mut words = arguments.into_iter().peekable();
    let mut kept = Vec::from_iter(words.by_ref().take(2));
    let mut notes = Vec::new();
    while let Some(word) = words.next_if(|word| word != "--") {
        let text = word.to_string_lossy().into_owned();
        let (flag, joined) = text
            .split_once('=')
            .map_or((&*text, None), |(flag, value)| (flag, Some(value)));
        let own = own_flag(command, flag);
        let reason = match meaning(flag).filter(|_| own.is_none()) {
            None => {
                kept.push(word);
                // A value may look like a flag.
                let takes_value = own.is_some_and(|own| own.is_allow_hyphen_values_set() && joined.is_none());
                kept.extend(words.next_if(|_| takes_value));
                continue;
            }
            Some(Meaning::Same(name)) if own_flag(command, &format!("--{name}")).is_some() => {
                kept.push(format!("--{name}").into());
                kept.extend(joined.map(OsString::from));
                continue;
            }
            Some(Meaning::Same(_)) => "this command has no such setting",
            Some(Meaning::Idle(takes, reason)) => {
                let is_its_value = |next: &OsString| match takes {
                    Takes::Nothing => false,
                    Takes::Value => true,
                    Takes::Switch => ["on", "off", "auto", "0", "1"].iter().any(|switch| next == switch),
                };
                words.next_if(|next| joined.is_none() && is_its_value(next));
                notes.push(format!("{flag} does not apply: {reason}"));
                continue;
            }
            Some(Meaning::Missing(reason)) => reason,
        };
        let message = format!("llama.cpp's {flag} does not apply: {reason}");
        command.error(ErrorKind::UnknownArgument, message).exit()
    }
    kept.extend(words);
    (kept, notes)
}
