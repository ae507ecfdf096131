//! Checks a converted vocabulary against the checkpoint's own tokenizer, run by Hugging Face's library.

use rustc_hash::FxHashMap;
use serde_json::{Map, json};

use super::added_tokens::AddedToken;
use super::tokenizer_json::TokenizerJson;
use crate::gguf::Metadata;
use crate::tokenizer::{Controls, Token, Tokenizer, alphabet};

/// Each kind of text, and a sample of it.
const PROBES: &[(&str, &str)] = &[
    (
        "plain English",
        "The quick brown fox doesn't jump; it's 12345.678 km away, I'LL SAY!",
    ),
    (
        "accented, Greek or Cyrillic text",
        "Déjà vu: naïve café, Größe, señor, Ελληνικά, русский язык",
    ),
    ("East Asian text or emoji", "日本語のテキスト 中文 한국어 🙂🚀"),
    (
        "runs of white space, as in code",
        "a  b   c\t\td \n\n  e\r\n    return x[0]+=1;\n",
    ),
];

/// Each probe text, and the ids that the checkpoint's tokenizer gives it. Any beyond [`PROBES`] has special tokens.
pub(super) type Reference = Result<Vec<(String, Vec<Token>)>, String>;

pub(super) fn reference_ids(json: &TokenizerJson, added: &[AddedToken]) -> Reference {
    let special = added.iter().rfind(|token| token.is_special).map(|token| &token.text);
    let mut probes: Vec<String> = PROBES.iter().map(|&(_, probe)| probe.into()).collect();
    probes.extend(special.map(|special| format!("before{special} after it{special}\nnext")));

    // Only tokens that occur in a probe can show in its ids. Leaving out the rest spares a second whole vocabulary.
    let all = format!(" {}", probes.join(" ")).replace('>', "> ") + &probes.concat();
    let spellings = [alphabet::spell(all.as_bytes()), all.replace(' ', "▁")].join("\0");
    let occurs = |text: &str| spellings.contains(text);
    let wanted = |text: &str| occurs(text) || text.starts_with("<0x") || json.model.unk_token.as_deref() == Some(text);
    let mut vocab: Map<_, _> = json
        .model
        .vocab
        .iter()
        .filter(|(text, _)| wanted(&text.0))
        .map(|(text, id)| (text.0.to_string(), json!(id)))
        .collect();
    let merges: Vec<_> = json
        .model
        .merges
        .iter()
        .map(|merge| merge.parts())
        .filter(|(left, right)| {
            vocab.contains_key(*left) && vocab.contains_key(*right) && vocab.contains_key(&[*left, *right].concat())
        })
        .collect();
    vocab.extend(added.iter().map(|token| (token.text.clone(), json!(token.id))));
    // Only tokenizer.json says whether a token takes up the spaces beside it.
    let entries = FxHashMap::from_iter(json.added_tokens.iter().map(|entry| (entry["content"].as_str(), entry)));
    let added = added.iter().map(
        |AddedToken {
             text, id, is_special, ..
         }| {
            let flag = |name: &str| entries.get(&Some(text)).is_some_and(|entry| entry[name] == true);
            json!({
                "id": id, "content": text, "special": is_special, "single_word": flag("single_word"),
                "lstrip": flag("lstrip"), "rstrip": flag("rstrip"), "normalized": flag("normalized"),
            })
        },
    );

    let model = &json.model;
    let small = json!({
        "added_tokens": Vec::from_iter(added),
        "normalizer": json.normalizer,
        "pre_tokenizer": json.pre_tokenizer,
        "model": {
            "type": "BPE", "vocab": vocab, "merges": merges,
            "byte_fallback": model.byte_fallback, "ignore_merges": model.ignore_merges, "unk_token": model.unk_token,
        },
    });
    let theirs = tokenizers::Tokenizer::from_bytes(small.to_string()).map_err(|error| error.to_string())?;
    let encode = |probe: String| {
        theirs
            .encode_fast(probe.as_str(), false)
            .map(|encoding| (probe, encoding.get_ids().to_vec()))
    };
    probes
        .into_iter()
        .map(encode)
        .collect::<Result<_, _>>()
        .map_err(|error| error.to_string())
}

/// A warning, unless the converted vocabulary gives the same ids.
pub(super) fn compare(reference: Reference, metadata: &Metadata) -> Option<String> {
    let (probes, ours) = match reference.and_then(|probes| Ok((probes, Tokenizer::new(metadata)?))) {
        Ok(both) => both,
        Err(problem) => {
            return Some(format!(
                "the token ids could not be checked against this tokenizer: {problem}"
            ));
        }
    };
    let (index, difference) = probes.into_iter().enumerate().find_map(|(index, (probe, expected))| {
        let found = ours.encode(&probe, Controls::AsTokens);
        let at = (0..expected.len().max(found.len())).find(|&at| expected.get(at) != found.get(at))?;
        let known = |id: &&Token| (**id as usize) < ours.vocabulary.len();
        let from_there = |ids: &[Token]| {
            Vec::from_iter(
                ids.iter()
                    .skip(at)
                    .take(3)
                    .filter(known)
                    .map(|&id| ours.vocabulary.text(id)),
            )
        };
        Some((
            index,
            format!(
                "in {probe:?}, {:?} where the original has {:?}",
                from_there(&found),
                from_there(&expected)
            ),
        ))
    })?;
    Some(match PROBES.get(index) {
        Some((kind, _)) => format!(
            "GGUF gives other token ids than this tokenizer for {kind}: {difference}. The model will do worse on such text, \
             here and in llama.cpp; if you use it on that, compare the ids of a sample before you publish"
        ),
        None => format!(
            "GGUF cuts the text right beside a special token otherwise than this tokenizer: {difference}. Plain text gets \
             the same ids. A chat differs by about one space at each turn's edge, as in every GGUF of this model; that rarely \
             matters, and needs no action"
        ),
    })
}
