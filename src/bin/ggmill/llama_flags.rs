//! What becomes of llama.cpp's flags that no command here has by that spelling.

/// What follows a flag.
#[derive(Clone, Copy)]
pub(super) enum Takes {
    Nothing,
    Value,
    /// Perhaps on, off or auto, or a number for them.
    Switch,
}

pub(super) enum Meaning {
    /// The flag with this long name.
    Same(&'static str),
    /// It cannot change a result here, for this reason.
    Idle(Takes, &'static str),
    /// Leaving it out would change the result.
    Missing(&'static str),
}

pub(super) fn meaning(flag: &str) -> Option<Meaning> {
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
        "--log-disable" => Same("quiet"),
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
        "-cml" | "--chatml" => Missing("give --chat-template chatml"),
        "-r" | "--reverse-prompt" | "--in-prefix" | "--in-suffix" => Missing("the chat template sets the turns"),
        "-e" | "--escape" => Missing("a prompt is taken as it is; read one with line ends by -f"),
        "--ignore-eos" | "-l" | "--logit-bias" => Missing("only a request to `ggmill serve` can bias tokens"),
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
