//! The Hub client, against a mock on loopback.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::json;

use crate::mock_hub::{COMMIT, Fault, MockHub};
use crate::support::*;

const WEIGHTS: &str = "model.safetensors";

/// The toy is both in the sandbox and on the Hub.
struct Scene {
    sandbox: Sandbox,
    hub: MockHub,
}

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

impl Scene {
    fn new() -> Self {
        Self::of(Sandbox::llama(), "toy")
    }

    fn of(sandbox: Sandbox, folder: &str) -> Self {
        Self {
            hub: MockHub::start(files_in(&sandbox, folder)),
            sandbox,
        }
    }

    /// With none of this machine's own tokens and proxies.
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

    /// Returns the notes.
    #[track_caller]
    fn converts(&self, name: &str, variables: &[(&str, &str)]) -> String {
        let notes = self.ok(&format!("convert {name} -o fetched.gguf"), variables).err;
        assert!(self.sandbox.tensors("fetched.gguf") == self.sandbox.tensors("toy.gguf"));
        self.sandbox.remove("fetched.gguf");
        notes
    }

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

    #[track_caller]
    fn assert_fetched_once(&self) {
        assert_eq!(
            self.hub.sent(WEIGHTS),
            self.sandbox.read(&format!("toy/{WEIGHTS}")).len()
        );
    }
}

#[test]
fn a_model_lands_in_huggingface_hubs_cache_and_then_works_offline() {
    let scene = Scene::new();
    let offline = [("HF_HUB_OFFLINE", "1")];
    scene.fails("mill/toy", &offline, &["not in the cache", "HF_HUB_OFFLINE"]);
    assert!(scene.hub.state().requests.is_empty());
    scene.converts("mill/toy", &[]);
    scene.converts("mill/toy", &[]);
    scene.assert_fetched_once();

    let cache = ".cache/huggingface/hub/models--mill--toy";
    assert_eq!(scene.sandbox.read(&format!("{cache}/refs/main")), COMMIT.as_bytes());
    let weights = scene.sandbox.read(&format!("toy/{WEIGHTS}"));
    let link = format!("{cache}/snapshots/{COMMIT}/{WEIGHTS}");
    assert!(scene.sandbox.read(&link) == weights);
    // On Windows, it is a hard link.
    if cfg!(unix) {
        let target = std::fs::read_link(scene.sandbox.path(&link)).unwrap();
        assert_eq!(target.to_str().unwrap(), format!("../../blobs/{}", sha256(&weights)));
    }
    scene.hub.state().requests.clear();
    scene.converts("mill/toy", &offline);
    scene.converts(&format!("mill/toy@{COMMIT}"), &offline);
    assert!(scene.hub.state().requests.is_empty());
}

#[test]
fn programs_that_fetch_a_model_together_all_get_it() {
    let scene = Scene::new();
    let expected = scene.sandbox.tensors("toy.gguf");
    // A race shows only at times, so each round starts from an empty cache.
    for round in 0..12 {
        let cache = scene.sandbox.path(&format!("cache-{round}"));
        let convert = |output: &str| {
            let variables = [("HF_HUB_CACHE", cache.to_str().unwrap())];
            scene.ok(&format!("convert mill/toy -o {output}"), &variables);
            assert!(scene.sandbox.tensors(output) == expected);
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
    let scene = Scene::new();
    scene.hub.state().faults = [Fault::Cut, Fault::TooMany(1), Fault::Stall].into();
    let notes = scene.converts("mill/toy", &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]);
    assert_mentions(&notes, &["broke off", "(status 429); trying again in 1.0 s", "stalled"]);
    scene.assert_fetched_once();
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
        let scene = Scene::new();
        scene.hub.state().faults = [Fault::Cut].into_iter().chain(faults).collect();
        scene.fails("mill/toy", &[], &[WEIGHTS, cause]);
        scene.fails("mill/toy", &[("HF_HUB_OFFLINE", "1")], &["mill/toy"]);
        scene.converts("mill/toy", &[]);
        scene.assert_fetched_once();
    }
}

#[test]
fn a_mirror_that_knows_no_ranges_or_digests_still_gives_the_right_file() {
    let scene = Scene::new();
    scene.hub.state().ignores_ranges = true;
    scene.hub.state().tag = Some("5f3a-1e0");
    scene.converts("mill/toy", &[]);
}

#[test]
fn a_download_with_the_wrong_digest_is_discarded() {
    let scene = Scene::new();
    scene.hub.state().faults = [Fault::Corrupt].into();
    scene.fails("mill/toy", &[], &[WEIGHTS, "SHA-256"]);
    scene.converts("mill/toy", &[]);
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let scene = Scene::new();
    let store = MockHub::start(files_in(&scene.sandbox, "toy"));
    store.state().tag = Some(COMMIT);
    scene.hub.state().store = Some(store.address.clone());
    scene.hub.state().token = Some("secret");
    scene.converts("mill/old", &[("HF_TOKEN", "secret")]);
    assert!(store.sent(WEIGHTS) > 0 && store.state().requests.iter().all(|request| request.token.is_none()));
}

#[test]
fn a_gated_model_opens_with_a_token_from_any_of_its_places() {
    for variable in [
        ("HUGGING_FACE_HUB_TOKEN", "secret"),
        ("HF_TOKEN_PATH", "~/token"),
        ("HF_HOME", "~"),
    ] {
        let scene = Scene::new();
        scene.hub.state().token = Some("secret");
        scene.sandbox.write("token", "secret\n");
        scene.fails("mill/toy", &[], &["gated", "needs HF_TOKEN"]);
        scene.fails("mill/toy", &[("HF_TOKEN", "wrong")], &["gated", "gives no access"]);
        scene.converts("mill/toy", &[variable]);
    }
}

#[test]
fn the_cache_is_where_huggingface_hubs_variables_put_it() {
    let scene = Scene::new();
    for (variable, value, folder) in [
        ("HUGGINGFACE_HUB_CACHE", "~/a", "a"),
        ("HF_HOME", "~/b", "b/hub"),
        ("XDG_CACHE_HOME", "$HOME/c", "c/huggingface/hub"),
    ] {
        scene.converts("mill/toy", &[(variable, value)]);
        assert!(scene.sandbox.path(folder).join("models--mill--toy/refs/main").exists());
    }
}

#[test]
fn a_proxy_is_used_or_named() {
    let scene = Scene::new();
    scene.fails(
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
    scene.fails("mill/toy", &[("all_proxy", &address)], &["mill/toy"]);
    assert_eq!(greeting.join().unwrap().unwrap(), [5]);
    assert!(scene.hub.state().requests.is_empty());
    scene.converts("mill/toy", &[("all_proxy", &address), ("no_proxy", "127.0.0.1")]);
}

#[test]
fn only_headers_are_fetched_until_the_weights_are_needed() {
    let scene = Scene::new();
    let weights = scene.sandbox.read(&format!("toy/{WEIGHTS}"));
    let header_len = 8 + u64::from_le_bytes(*weights.first_chunk().unwrap()) as usize;
    for command in [
        "quantize --dry-run SOURCE Q4_0",
        "convert --dry-run SOURCE",
        "inspect SOURCE --json",
        "tokenize -m SOURCE -p hi",
    ] {
        let [local, remote] = ["toy", "mill/toy"].map(|source| scene.ok(&command.replace("SOURCE", source), &[]).out);
        assert_eq!(remote.replace("mill/toy", "toy"), local);
    }
    assert_eq!(scene.hub.sent(WEIGHTS), header_len);
    scene.converts("mill/toy", &[]);
    scene.assert_fetched_once();

    let sandbox = Sandbox::llama();
    sandbox.edit_json("toy/config.json", |config| config["hidden_act"] = json!("relu"));
    let scene = Scene::of(sandbox, "toy");
    scene.fails("mill/toy", &[], &["hidden_act"]);
    assert_eq!(scene.hub.sent(WEIGHTS), 0);
}

#[test]
fn revisions_and_models_that_are_not_there_are_named() {
    let scene = Scene::new();
    scene.converts("mill/toy@v1", &[]);
    scene.fails("mill/toy@v2", &[], &["mill/toy@v2", "no such revision"]);
    scene.fails("mill/none", &[], &["mill/none", "no such model"]);
}

#[test]
fn a_gguf_is_picked_by_type_or_name_with_its_shards() {
    let sandbox = Sandbox::llama();
    std::fs::create_dir(sandbox.path("published")).unwrap();
    sandbox.ok("quantize toy published/toy-Q4_0.gguf Q4_0");
    sandbox.ok("split toy.gguf published/toy-BF16 --split-max-tensors 12");
    let scene = Scene::of(sandbox, "published");
    assert_mentions(&scene.ok("inspect mill/toy:q4_0", &[]).out, &["Q4_0"]);
    assert!(scene.hub.sent("Q4_0.gguf") < scene.sandbox.read("published/toy-Q4_0.gguf").len() / 4);

    for name in ["mill/toy:BF16", "mill/toy/toy-BF16-00001-of-00002.gguf"] {
        scene.converts(name, &[]);
    }
    scene.converts("mill/toy:BF16", &[("HF_HUB_OFFLINE", "1")]);
    scene.ok("quantize mill/toy:BF16 Q8_0", &[]);
    assert!(scene.sandbox.path("toy-Q8_0.gguf").exists());
    scene.fails("mill/toy:Q5_0", &[], &["no such file", "toy-Q4_0.gguf"]);
    scene.fails("mill/toy", &[], &["could be any of"]);
}

#[test]
fn an_adapter_fetches_only_what_it_needs_of_its_base() {
    let sandbox = Sandbox::with("llama", golden("fine_tunes/adapters.json")["lora"]["settings"].take());
    sandbox.copy_adapter("lora", "adapter");
    sandbox.ok("convert -y adapter -o toy.gguf");
    sandbox.edit_json("adapter/adapter_config.json", |config| {
        config["base_model_name_or_path"] = json!("mill/toy")
    });
    let scene = Scene::of(sandbox, "toy");
    scene.ok("convert adapter --adapter-only", &[]);
    assert!(scene.hub.sent(WEIGHTS) < 4000);
    scene.converts("adapter", &[]);
    scene.assert_fetched_once();
}

#[test]
fn a_torch_archive_is_also_read_by_its_headers() {
    let sandbox = Sandbox::with("llama", golden("fine_tunes/archives.json")["settings"].take());
    sandbox.remove(&format!("toy/{WEIGHTS}"));
    sandbox.write(
        "toy/pytorch_model.bin",
        std::fs::read("testdata/golden/fine_tunes/zip.bin").unwrap(),
    );
    let scene = Scene::of(sandbox, "toy");
    assert_mentions(&scene.ok("inspect mill/toy", &[]).out, &["ffn_down"]);
    assert!(
        !scene
            .sandbox
            .path(&format!(
                ".cache/huggingface/hub/models--mill--toy/snapshots/{COMMIT}/pytorch_model.bin"
            ))
            .exists()
    );
    scene.converts("mill/toy", &[]);
}

#[test]
fn a_quota_that_is_used_up_is_waited_for() {
    let scene = Scene::new();
    scene.hub.state().faults = [Fault::OverQuota(r#""resolvers";r=0;t=1"#)].into();
    assert_mentions(
        &scene.converts("mill/toy", &[]),
        &["(status 429); trying again in 2.0 s"],
    );
}

#[test]
fn an_address_that_has_expired_is_asked_for_again() {
    let scene = Scene::new();
    let store = MockHub::start(files_in(&scene.sandbox, "toy"));
    store.state().faults = [Fault::Cut, Fault::ExpiredAddress].into();
    scene.hub.state().store = Some(store.address.clone());
    assert_mentions(&scene.converts("mill/toy", &[]), &["has expired"]);
    assert_eq!(store.sent(WEIGHTS), scene.sandbox.read(&format!("toy/{WEIGHTS}")).len());
}

#[test]
fn a_token_that_expires_is_read_again_or_named() {
    for is_renewed in [true, false] {
        let scene = Scene::new();
        let variables = [("HF_TOKEN_PATH", "~/token")];
        scene.sandbox.write("token", "first");
        scene.hub.state().token = Some("first");
        scene.hub.state().faults = [Fault::Cut, Fault::ExpiredToken("second")].into();
        if is_renewed {
            scene.hub.state().token_file = Some(scene.sandbox.path("token"));
        } else {
            scene.fails("mill/toy", &variables, &[WEIGHTS, "token has expired"]);
            scene.sandbox.write("token", "second");
        }
        scene.converts("mill/toy", &variables);
        scene.assert_fetched_once();
    }
}

#[test]
fn a_file_that_comes_in_many_ranges_is_whole() {
    let scene = Scene::new();
    scene.hub.state().max_range = Some(20_000);
    assert!(!scene.converts("mill/toy", &[]).contains("trying again"));
    scene.assert_fetched_once();
}

#[test]
fn the_header_of_a_file_of_400_gb_is_read_without_room_for_the_rest() {
    let sandbox = Sandbox::llama();
    let hub = MockHub::start([("toy-BF16.gguf".into(), sandbox.read("toy.gguf"))].into());
    hub.state().claimed_len = Some(400_000_000_000);
    let scene = Scene { sandbox, hub };
    assert_mentions(&scene.ok("inspect mill/toy", &[]).out, &["ffn_down"]);
}

/// The layout is what huggingface_hub makes with this variable, or on a file system that refuses links.
#[test]
fn a_cache_without_links_holds_the_files_themselves() {
    let scene = Scene::new();
    let no_links = [("HF_HUB_DISABLE_SYMLINKS", "1")];
    let cache = scene.sandbox.path(".cache/huggingface/hub/models--mill--toy");
    let weights = cache.join("snapshots").join(COMMIT).join(WEIGHTS);
    let blob = cache
        .join("blobs")
        .join(sha256(&scene.sandbox.read(&format!("toy/{WEIGHTS}"))));
    std::thread::scope(|scope| {
        for program in 0..3 {
            let (scene, no_links) = (&scene, &no_links);
            scope.spawn(move || scene.ok(&format!("convert mill/toy -o {program}.gguf"), no_links));
        }
    });
    assert!(weights.symlink_metadata().unwrap().is_file() && !blob.exists());
    scene.converts("mill/toy", &[("HF_HUB_OFFLINE", "1")]);

    // A blob that was there before may serve other snapshots, so it stays.
    std::fs::rename(&weights, &blob).unwrap();
    scene.converts("mill/toy", &no_links);
    assert!(weights.symlink_metadata().unwrap().is_file() && blob.exists());
    scene.assert_fetched_once();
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
    let scene = Scene { sandbox, hub };
    scene.converts("mill/toy", &[]);
    scene.converts("mill/toy:BF16", &[]);
    for (tag, file) in [("F16", names[1]), ("Q8_0", names[2]), ("F32", names[3])] {
        scene.fails(&format!("mill/toy:{tag}"), &[], &["no main model", file]);
    }
    assert_eq!(scene.hub.sent(".gguf"), 0);
    scene.converts("mill/toy/MTP/toy-Q8_0-MTP.gguf", &[]);
}
