//! Checks a converted vocabulary against the checkpoint's own tokenizer, run by Hugging Face's library.

use serde_json::{Map, Value as Json, json};

use super::tokenizer_json::TokenizerJson;
use crate::gguf::Metadata;
use crate::tokenizer::{Controls, Token, Tokenizer, alphabet};

const PROBES: &[&str] = &[
    "The quick brown fox doesn't jump; it's 12345.678 km away, I'LL SAY!",
    "Déjà vu: naïve café, Größe, señor, Ελληνικά, русский язык",
    "日本語のテキスト 中文 한국어 🙂🚀",
    "a  b   c\t\td \n\n  e\r\n    return x[0]+=1;\n",
];

/// Each probe text, and the ids that the checkpoint's tokenizer gives it.
pub(super) type Reference = Result<Vec<(String, Vec<Token>)>, String>;

pub(super) fn reference_ids(json: &TokenizerJson) -> Reference {
    let added = |token: &Json| Some((token["content"].as_str()?.to_owned(), token["id"].clone()));
    let special = json
        .added_tokens
        .iter()
        .rfind(|token| token["special"] == true)
        .and_then(added);
    let mut probes: Vec<String> = PROBES.iter().map(|&probe| probe.into()).collect();
    probes.extend(special.map(|(special, _)| format!("before{special} after it{special}\nnext")));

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
    vocab.extend(json.added_tokens.iter().filter_map(added));

    let model = &json.model;
    let small = json!({
        "added_tokens": json.added_tokens,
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
    probes.into_iter().find_map(|(probe, expected)| {
        let found = ours.encode(&probe, Controls::AsTokens);
        let at = (0..expected.len().max(found.len())).find(|&at| expected.get(at) != found.get(at))?;
        let from_there = |ids: &[Token]| Vec::from_iter(ids.iter().skip(at).take(4).copied());
        Some(format!(
            "the converted vocabulary gives other token ids than this tokenizer, which can harm quality: in {probe:?}, {:?} where \
             the original has {:?}",
            from_there(&found),
            from_there(&expected)
        ))
    })
}
