//! Tests downloading from the Hugging Face Hub (caching, retries, resuming and access tokens) against the mock in
//! `mock_hub.rs`.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::json;

use crate::mock_hub::{COMMIT, Fault, MockHub};
use crate::support::*;

const WEIGHTS: &str = "model.safetensors";

/// A test fixture: a sandbox, and a mock Hub that serves a copy of one of its folders as `mill/toy`.
struct Fixture {
    sandbox: Sandbox,
    hub: MockHub,
}

/// Reads every file of `folder`, keyed by name.
fn files_in(sandbox: &Sandbox, folder: &str) -> BTreeMap<String, Vec<u8>> {
    let entries = std::fs::read_dir(sandbox.path(folder)).unwrap().flatten();
    entries
        .map(|entry| {
            (
                entry.file_name().into_string().unwrap(),
                std::fs::read(entry.path()).unwrap(),
            )
        })
        .collect()
}

impl Fixture {
    fn new() -> Self {
        Self::of(Sandbox::llama(), "toy")
    }

    fn of(sandbox: Sandbox, folder: &str) -> Self {
        Self {
            hub: MockHub::start(files_in(&sandbox, folder)),
            sandbox,
        }
    }

    /// Prepares a ggmill command that uses the mock, without the user's own access tokens and proxy settings.
    fn command(&self, arguments: &str) -> Command {
        let mut command = self.sandbox.command(arguments);
        command.env_clear().envs(std::env::vars().filter(|(name, _)| {
            ["PATH", "SYSTEMROOT", "QEMU", "WINE"]
                .iter()
                .any(|kept| name.to_uppercase().starts_with(kept))
        }));
        command
            .envs(["HOME", "USERPROFILE"].map(|name| (name, self.sandbox.path(""))))
            .env("HF_ENDPOINT", &self.hub.address);
        command
    }

    fn run(&self, arguments: &str, variables: &[(&str, &str)]) -> Output {
        Output::of(self.command(arguments).envs(variables.iter().copied()))
    }

    #[track_caller]
    fn ok(&self, arguments: &str, variables: &[(&str, &str)]) -> Output {
        let output = self.run(arguments, variables);
        assert_eq!(output.status, 0, "{arguments}: {}", output.err);
        output
    }

    /// Converts the Hub model `name`, asserts that its tensors equal those of `toy.gguf`, and returns standard error.
    #[track_caller]
    fn converts(&self, name: &str, variables: &[(&str, &str)]) -> String {
        let notes = self.ok(&format!("convert {name} -o fetched.gguf"), variables).err;
        assert!(self.sandbox.tensors("fetched.gguf") == self.sandbox.tensors("toy.gguf"));
        self.sandbox.remove("fetched.gguf");
        notes
    }

    /// Asserts that converting the Hub model `name` writes nothing and gives one error with all of `parts`.
    #[track_caller]
    fn fails(&self, name: &str, variables: &[(&str, &str)], parts: &[&str]) {
        let output = self.run(&format!("convert {name} -o fetched.gguf"), variables);
        assert_eq!(
            (output.status, output.err.matches("error:").count()),
            (1, 1),
            "{}",
            output.err
        );
        assert_mentions(&output.err, parts);
        assert!(!self.sandbox.path("fetched.gguf").exists());
    }

    /// Asserts that the bytes of weights downloaded add up to exactly one copy of the file.
    #[track_caller]
    fn assert_fetched_once(&self) {
        assert_eq!(
            self.hub.sent(WEIGHTS),
            self.sandbox.read(&format!("toy/{WEIGHTS}")).len()
        );
    }
}

#[test]
fn a_quantized_checkpoint_is_planned_before_its_weights_are_fetched() {
    for scheme in ["nf4", "gptq", "gptq-act-order", "awq", "packed", "nvfp4"] {
        let (sandbox, _) = crate::quantized_sources::quantized_toy(scheme);
        sandbox.ok("convert toy -o toy.gguf");
        let fixture = Fixture::of(sandbox, "toy");
        let [local, remote] =
            ["toy", "mill/toy"].map(|source| fixture.ok(&format!("convert --dry-run {source}"), &[]).out);
        assert_eq!(remote, local, "{scheme}");
        assert!(fixture.hub.sent(WEIGHTS) < 4000, "{scheme}");
        fixture.converts("mill/toy", &[]);
    }
}

#[test]
fn a_model_lands_in_huggingface_hubs_cache_and_then_works_offline() {
    let fixture = Fixture::new();
    let offline = [("HF_HUB_OFFLINE", "1")];
    fixture.fails("mill/toy", &offline, &["not in the cache", "HF_HUB_OFFLINE"]);
    assert!(fixture.hub.state().requests.is_empty());
    fixture.converts("mill/toy", &[]);
    fixture.converts("mill/toy", &[]);
    fixture.assert_fetched_once();

    let cache = ".cache/huggingface/hub/models--mill--toy";
    assert_eq!(fixture.sandbox.read(&format!("{cache}/refs/main")), COMMIT.as_bytes());
    let weights = fixture.sandbox.read(&format!("toy/{WEIGHTS}"));
    let link = format!("{cache}/snapshots/{COMMIT}/{WEIGHTS}");
    assert!(fixture.sandbox.read(&link) == weights);
    // On Windows, it is a hard link.
    if cfg!(unix) {
        let target = std::fs::read_link(fixture.sandbox.path(&link)).unwrap();
        assert_eq!(target.to_str().unwrap(), format!("../../blobs/{}", sha256(&weights)));
    }
    fixture.hub.state().requests.clear();
    fixture.converts("mill/toy", &offline);
    fixture.converts(&format!("mill/toy@{COMMIT}"), &offline);
    assert!(fixture.hub.state().requests.is_empty());
}

#[test]
fn programs_that_fetch_a_model_together_all_get_it() {
    let fixture = Fixture::new();
    let expected = fixture.sandbox.tensors("toy.gguf");
    // A race shows only at times, so each round starts from an empty cache.
    for round in 0..12 {
        let cache = fixture.sandbox.path(&format!("cache-{round}"));
        let convert = |output: &str| {
            let variables = [("HF_HUB_CACHE", cache.to_str().unwrap())];
            fixture.ok(&format!("convert mill/toy -o {output}"), &variables);
            assert!(fixture.sandbox.tensors(output) == expected);
        };
        std::thread::scope(|scope| {
            for program in 0..4 {
                scope.spawn(move || convert(&format!("{round}-{program}.gguf")));
            }
        });
    }
}

#[test]
fn a_cut_a_stall_and_a_429_cost_no_byte_twice() {
    let fixture = Fixture::new();
    fixture.hub.state().faults = [Fault::Cut, Fault::TooMany(1), Fault::Stall].into();
    let notes = fixture.converts("mill/toy", &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]);
    assert_mentions(&notes, &["broke off", "(status 429); trying again in 1.0 s", "stalled"]);
    fixture.assert_fetched_once();
}

#[test]
fn a_later_run_goes_on_where_one_failed() {
    for (faults, cause) in [
        (vec![Fault::Forbidden], "gated"),
        (vec![Fault::TooMany(86_400)], "86400 seconds"),
        // huggingface_hub waits for one second more than `t`, and only for a quota that is used up.
        (vec![Fault::OverQuota(r#""resolvers";r=0;t=900"#)], "901 seconds"),
        (
            vec![Fault::OverQuota(r#""api";r=5;t=999, "pages"; t=400; r=0"#)],
            "401 seconds",
        ),
        (vec![Fault::TooMany(0); 4], "5 times in a row"),
    ] {
        let fixture = Fixture::new();
        fixture.hub.state().faults = [Fault::Cut].into_iter().chain(faults).collect();
        fixture.fails("mill/toy", &[], &[WEIGHTS, cause]);
        fixture.fails("mill/toy", &[("HF_HUB_OFFLINE", "1")], &["mill/toy"]);
        fixture.converts("mill/toy", &[]);
        fixture.assert_fetched_once();
    }
}

#[test]
fn a_mirror_that_knows_no_ranges_or_digests_still_gives_the_right_file() {
    let fixture = Fixture::new();
    fixture.hub.state().ignores_ranges = true;
    fixture.hub.state().tag = Some("5f3a-1e0");
    fixture.converts("mill/toy", &[]);
}

#[test]
fn a_download_with_the_wrong_digest_is_discarded() {
    let fixture = Fixture::new();
    fixture.hub.state().faults = [Fault::Corrupt].into();
    fixture.fails("mill/toy", &[], &[WEIGHTS, "SHA-256"]);
    fixture.converts("mill/toy", &[]);
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let fixture = Fixture::new();
    let store = MockHub::start(files_in(&fixture.sandbox, "toy"));
    store.state().tag = Some(COMMIT);
    fixture.hub.state().store = Some(store.address.clone());
    fixture.hub.state().token = Some("secret");
    fixture.converts("mill/old", &[("HF_TOKEN", "secret")]);
    assert!(store.sent(WEIGHTS) > 0 && store.state().requests.iter().all(|request| request.token.is_none()));
}

#[test]
fn a_gated_model_opens_with_a_token_from_any_of_its_places() {
    for variable in [
        ("HUGGING_FACE_HUB_TOKEN", "secret"),
        ("HF_TOKEN_PATH", "~/token"),
        ("HF_HOME", "~"),
    ] {
        let fixture = Fixture::new();
        fixture.hub.state().token = Some("secret");
        fixture.sandbox.write("token", "secret\n");
        fixture.fails("mill/toy", &[], &["gated", "needs HF_TOKEN"]);
        fixture.fails("mill/toy", &[("HF_TOKEN", "wrong")], &["gated", "gives no access"]);
        fixture.converts("mill/toy", &[variable]);
    }
}

#[test]
fn the_cache_is_where_huggingface_hubs_variables_put_it() {
    let fixture = Fixture::new();
    for (variable, value, folder) in [
        ("HUGGINGFACE_HUB_CACHE", "~/a", "a"),
        ("HF_HOME", "~/b", "b/hub"),
        ("XDG_CACHE_HOME", "$HOME/c", "c/huggingface/hub"),
    ] {
        fixture.converts("mill/toy", &[(variable, value)]);
        assert!(
            fixture
                .sandbox
                .path(folder)
                .join("models--mill--toy/refs/main")
                .exists()
        );
    }
}

#[test]
fn a_proxy_is_used_or_named() {
    let fixture = Fixture::new();
    fixture.fails(
        "mill/toy",
        &[("all_proxy", "gopher://127.0.0.1:1")],
        &["all_proxy", "cannot be used"],
    );
    let proxy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("socks5://{}", proxy.local_addr().unwrap());
    let greeting = std::thread::spawn(move || {
        let mut version = [0];
        std::io::Read::read_exact(&mut proxy.accept().unwrap().0, &mut version).map(|()| version)
    });
    fixture.fails("mill/toy", &[("all_proxy", &address)], &["mill/toy"]);
    assert_eq!(greeting.join().unwrap().unwrap(), [5]);
    assert!(fixture.hub.state().requests.is_empty());
    fixture.converts("mill/toy", &[("all_proxy", &address), ("no_proxy", "127.0.0.1")]);
}

#[test]
fn only_headers_are_fetched_until_the_weights_are_needed() {
    let fixture = Fixture::new();
    let weights = fixture.sandbox.read(&format!("toy/{WEIGHTS}"));
    let header_len = 8 + u64::from_le_bytes(*weights.first_chunk().unwrap()) as usize;
    for command in [
        "quantize --dry-run SOURCE Q4_0",
        "convert --dry-run SOURCE",
        "inspect SOURCE --json",
        "tokenize -m SOURCE -p hi",
    ] {
        let [local, remote] = ["toy", "mill/toy"].map(|source| fixture.ok(&command.replace("SOURCE", source), &[]).out);
        assert_eq!(remote.replace("mill/toy", "toy"), local);
    }
    assert_eq!(fixture.hub.sent(WEIGHTS), header_len);
    fixture.converts("mill/toy", &[]);
    fixture.assert_fetched_once();

    let sandbox = Sandbox::llama();
    sandbox.edit_json("toy/config.json", |config| config["hidden_act"] = json!("relu"));
    let fixture = Fixture::of(sandbox, "toy");
    fixture.fails("mill/toy", &[], &["hidden_act"]);
    assert_eq!(fixture.hub.sent(WEIGHTS), 0);
}

#[test]
fn revisions_and_models_that_are_not_there_are_named() {
    let fixture = Fixture::new();
    fixture.converts("mill/toy@v1", &[]);
    fixture.fails("mill/toy@v2", &[], &["mill/toy@v2", "no such revision"]);
    fixture.fails("mill/none", &[], &["mill/none", "no such model"]);
}

#[test]
fn a_gguf_is_picked_by_type_or_name_with_its_shards() {
    let sandbox = Sandbox::llama();
    std::fs::create_dir(sandbox.path("published")).unwrap();
    sandbox.ok("quantize toy published/toy-Q4_0.gguf Q4_0");
    sandbox.ok("split toy.gguf published/toy-BF16 --split-max-tensors 12");
    let fixture = Fixture::of(sandbox, "published");
    assert_mentions(&fixture.ok("inspect mill/toy:q4_0", &[]).out, &["Q4_0"]);
    assert!(fixture.hub.sent("Q4_0.gguf") < fixture.sandbox.read("published/toy-Q4_0.gguf").len() / 4);

    for name in ["mill/toy:BF16", "mill/toy/toy-BF16-00001-of-00002.gguf"] {
        fixture.converts(name, &[]);
    }
    fixture.converts("mill/toy:BF16", &[("HF_HUB_OFFLINE", "1")]);
    fixture.ok("quantize mill/toy:BF16 Q8_0", &[]);
    assert!(fixture.sandbox.path("toy-Q8_0.gguf").exists());
    fixture.fails("mill/toy:Q5_0", &[], &["no such file", "toy-Q4_0.gguf"]);
    fixture.fails("mill/toy", &[], &["could be any of"]);
}

#[test]
fn an_adapter_fetches_only_what_it_needs_of_its_base() {
    let sandbox = Sandbox::with("llama", golden("fine_tunes/adapters.json")["lora"]["settings"].take());
    sandbox.copy_adapter("lora", "adapter");
    sandbox.ok("convert -y adapter -o toy.gguf");
    sandbox.edit_json("adapter/adapter_config.json", |config| {
        config["base_model_name_or_path"] = json!("mill/toy")
    });
    let fixture = Fixture::of(sandbox, "toy");
    fixture.ok("convert adapter --adapter-only", &[]);
    assert!(fixture.hub.sent(WEIGHTS) < 4000);
    fixture.converts("adapter", &[]);
    fixture.assert_fetched_once();
}

#[test]
fn a_torch_archive_is_also_read_by_its_headers() {
    let sandbox = Sandbox::with("llama", golden("fine_tunes/archives.json")["settings"].take());
    sandbox.remove(&format!("toy/{WEIGHTS}"));
    sandbox.write(
        "toy/pytorch_model.bin",
        std::fs::read("testdata/golden/fine_tunes/zip.bin").unwrap(),
    );
    let fixture = Fixture::of(sandbox, "toy");
    assert_mentions(&fixture.ok("inspect mill/toy", &[]).out, &["ffn_down"]);
    assert!(
        !fixture
            .sandbox
            .path(&format!(
                ".cache/huggingface/hub/models--mill--toy/snapshots/{COMMIT}/pytorch_model.bin"
            ))
            .exists()
    );
    fixture.converts("mill/toy", &[]);
}

#[test]
fn a_quota_that_is_used_up_is_waited_for() {
    let fixture = Fixture::new();
    fixture.hub.state().faults = [Fault::OverQuota(r#""resolvers";r=0;t=1"#)].into();
    assert_mentions(
        &fixture.converts("mill/toy", &[]),
        &["(status 429); trying again in 2.0 s"],
    );
}

#[test]
fn an_address_that_has_expired_is_asked_for_again() {
    let fixture = Fixture::new();
    let store = MockHub::start(files_in(&fixture.sandbox, "toy"));
    store.state().faults = [Fault::Cut, Fault::ExpiredAddress].into();
    fixture.hub.state().store = Some(store.address.clone());
    assert_mentions(&fixture.converts("mill/toy", &[]), &["has expired"]);
    assert_eq!(
        store.sent(WEIGHTS),
        fixture.sandbox.read(&format!("toy/{WEIGHTS}")).len()
    );
}

#[test]
fn a_token_that_expires_is_read_again_or_named() {
    for is_renewed in [true, false] {
        let fixture = Fixture::new();
        let variables = [("HF_TOKEN_PATH", "~/token")];
        fixture.sandbox.write("token", "first");
        fixture.hub.state().token = Some("first");
        fixture.hub.state().faults = [Fault::Cut, Fault::ExpiredToken("second")].into();
        if is_renewed {
            fixture.hub.state().token_file = Some(fixture.sandbox.path("token"));
        } else {
            fixture.fails("mill/toy", &variables, &[WEIGHTS, "token has expired"]);
            fixture.sandbox.write("token", "second");
        }
        fixture.converts("mill/toy", &variables);
        fixture.assert_fetched_once();
    }
}

#[test]
fn a_file_that_comes_in_many_ranges_is_whole() {
    let fixture = Fixture::new();
    fixture.hub.state().max_range = Some(20_000);
    assert!(!fixture.converts("mill/toy", &[]).contains("trying again"));
    fixture.assert_fetched_once();
}

#[test]
fn the_header_of_a_file_of_400_gb_is_read_without_room_for_the_rest() {
    let sandbox = Sandbox::llama();
    let hub = MockHub::start([("toy-BF16.gguf".into(), sandbox.read("toy.gguf"))].into());
    hub.state().claimed_len = Some(400_000_000_000);
    let fixture = Fixture { sandbox, hub };
    assert_mentions(&fixture.ok("inspect mill/toy", &[]).out, &["ffn_down"]);
}

/// The layout is what huggingface_hub makes with this variable, or on a file system that refuses links.
#[test]
fn a_cache_without_links_holds_the_files_themselves() {
    let fixture = Fixture::new();
    let no_links = [("HF_HUB_DISABLE_SYMLINKS", "1")];
    let cache = fixture.sandbox.path(".cache/huggingface/hub/models--mill--toy");
    let weights = cache.join("snapshots").join(COMMIT).join(WEIGHTS);
    let blob = cache
        .join("blobs")
        .join(sha256(&fixture.sandbox.read(&format!("toy/{WEIGHTS}"))));
    std::thread::scope(|scope| {
        for program in 0..3 {
            let (fixture, no_links) = (&fixture, &no_links);
            scope.spawn(move || fixture.ok(&format!("convert mill/toy -o {program}.gguf"), no_links));
        }
    });
    assert!(weights.symlink_metadata().unwrap().is_file() && !blob.exists());
    fixture.converts("mill/toy", &[("HF_HUB_OFFLINE", "1")]);

    // A blob that was there before may serve other snapshots, so it stays.
    std::fs::rename(&weights, &blob).unwrap();
    fixture.converts("mill/toy", &no_links);
    assert!(weights.symlink_metadata().unwrap().is_file() && blob.exists());
    fixture.assert_fetched_once();
}

#[test]
fn only_a_main_model_is_picked_without_its_files_name() {
    let sandbox = Sandbox::llama();
    let names = [
        "toy.BF16.GGUF",
        "toy.mmproj-f16.gguf",
        "MTP/toy-Q8_0-MTP.gguf",
        "toy-LoRA-F32.gguf",
        "toy-draft-BF16.gguf",
        "toy-BF16-imatrix.gguf",
    ];
    let hub = MockHub::start(names.map(|name| (name.into(), sandbox.read("toy.gguf"))).into());
    let fixture = Fixture { sandbox, hub };
    fixture.converts("mill/toy", &[]);
    fixture.converts("mill/toy:BF16", &[]);
    for (tag, file) in [("F16", names[1]), ("Q8_0", names[2]), ("F32", names[3])] {
        fixture.fails(&format!("mill/toy:{tag}"), &[], &["no main model", file]);
    }
    assert_eq!(fixture.hub.sent(".gguf"), 0);
    fixture.converts("mill/toy/MTP/toy-Q8_0-MTP.gguf", &[]);
}
