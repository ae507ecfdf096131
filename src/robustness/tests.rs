//! Damaged files give errors, never panics, and ask for no memory out of proportion to their size.

use super::*;
use crate::quantize::quantize;
use crate::toy;

fn toy_file(family: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    toy::checkpoint::write(&toy::config(family), folder.path()).unwrap();
    quantize(
        &Source::open(folder.path(), &()).unwrap(),
        folder.path().join("toy"),
        &Options::new(FileType::Q4_0),
        &(),
    )
    .unwrap();
    std::fs::read(folder.path().join("toy")).unwrap()
}

/// Changes a few bytes at `places`, mostly to the values that break sizes.
fn mutated(bytes: &[u8], places: &[usize], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.u8(1..3) {
        let at = places[random.usize(..places.len())];
        bytes[at] = [
            0,
            1,
            0x7f,
            0xff,
            bytes[at].wrapping_add(1),
            bytes[at] ^ 0x20,
            random.u8(..),
        ][random.usize(..7)];
    }
    bytes
}

/// The result of `job`, which may hold at most eight times the file, beside what any job needs, such as its regular
/// expressions.
fn within_memory(job: fn(&[u8]) -> bool, bytes: &[u8]) -> bool {
    let mut accepted = false;
    let peak = allocation_counter::measure(|| accepted = job(bytes)).bytes_max;
    assert!(
        peak <= 8 * bytes.len() as u64 + (4 << 20),
        "{peak} bytes for a file of {}",
        bytes.len()
    );
    accepted
}

#[test]
fn a_hundred_thousand_mutations_and_every_cut_do_no_harm() {
    let mut random = fastrand::Rng::with_seed(1);
    for family in ["llama3", "gemma4", "ernie4_5-moe", "maple", "qwen35moe"] {
        let bytes = toy_file(family);
        let gguf = Gguf::parse(bytes.clone().into()).unwrap();
        let header_len = gguf.tensors[0].offset as usize;
        assert!((0..header_len).all(|len| {
            [plan, examine, run]
                .iter()
                .all(|&job| !within_memory(job, &bytes[..len]))
        }));

        // The start of each record, rather than the long lists of tokens.
        let starts = gguf
            .key_offsets
            .iter()
            .copied()
            .chain(gguf.tensors.iter().map(|tensor| tensor.record_offset));
        let places = Vec::from_iter((0..24).chain(starts.flat_map(|start| start..header_len.min(start + 64))));
        let mut planned = 0;
        let mut loaded = 0;
        let mut ran = 0;
        for case in 0..20_000 {
            let mutant = mutated(&bytes, &places, &mut random);
            planned += usize::from(within_memory(plan, &mutant));
            loaded += usize::from(within_memory(|bytes| into_model(bytes).is_some(), &mutant));
            // These read the weights too, which takes far longer.
            ran += usize::from(case % 8 == 0 && within_memory(run, &mutant));
            let _any_verdict = case % 32 == 1 && within_memory(examine, &mutant);
        }
        assert!(
            planned > 1000 && loaded > 100 && ran > 10,
            "too few mutants of {family} got far: {planned}, {loaded} and {ran}"
        );
    }
}

#[test]
fn a_damaged_imatrix_does_no_harm() {
    let mut random = fastrand::Rng::with_seed(2);
    for form in ["gguf", "dat"] {
        let bytes = std::fs::read(format!("testdata/golden/wide.imatrix.{form}")).unwrap();
        let places = Vec::from_iter((0..60).chain(0..1500));
        let refused = (0..2000)
            .filter(|_| !within_memory(imatrix, &mutated(&bytes, &places, &mut random)))
            .count();
        assert!((1..2000).contains(&refused));
    }
}

#[test]
fn a_damaged_torch_archive_does_no_harm() {
    let mut random = fastrand::Rng::with_seed(3);
    for form in ["zip", "legacy"] {
        let bytes = std::fs::read(format!("testdata/golden/fine_tunes/{form}.bin")).unwrap();
        assert!(archive(&bytes));
        // The pickle is at the start, and a zip's directory at the end.
        let places = Vec::from_iter((0..2500).chain(bytes.len() - 1500..bytes.len()));
        let refused = (0..10_000)
            .filter(|_| !within_memory(archive, &mutated(&bytes, &places, &mut random)))
            .count();
        assert!((1000..10_000).contains(&refused));
    }
}

#[test]
fn a_damaged_adapter_journal_or_tool_call_does_no_harm() {
    let mut random = fastrand::Rng::with_seed(4);
    let mut damage = |job: &dyn Fn(&[u8]) -> bool, bytes: &[u8], times: usize| {
        assert!(job(bytes));
        let places = Vec::from_iter(0..bytes.len().min(3000));
        assert!(
            (0..times)
                .filter(|_| !job(&mutated(bytes, &places, &mut random)))
                .count()
                > 0
        );
    };
    let base = tempfile::tempdir().unwrap();
    let mut config = toy::config("llama");
    for (setting, size) in [("hidden_size", 32), ("intermediate_size", 32), ("head_dim", 8)] {
        config[setting] = size.into();
    }
    toy::checkpoint::write(&config, base.path()).unwrap();
    let files = ["adapter_config.json", "adapter_model.safetensors"];
    let peft = files.map(|name| std::fs::read(format!("testdata/golden/fine_tunes/lora/{name}")).unwrap());
    damage(&|bytes| adapter(base.path(), bytes), &peft.join(&0), 60);
    damage(&journal, &[0, 1, 2, 1, 0, 0, 0, 0], 50);
    #[cfg(feature = "server")]
    damage(
        &reply,
        br#"1<|tool_call>call:f{s:<|"|>a<|"|>,n:[1,{b:2}]}<tool_call|>"#,
        2000,
    );
}
