//! A tokenizer of about 300 tokens, in the style and the files that a family uses.

use serde_json::{Value as Json, json};

/// `_` is a space.
const MERGES: &str =
    "_ t,h e,_t he,i n,_ a,e r,o n,r e,_ s,a t,_ w,e n,n d,_a nd,in g,_ o,o u,e d,i t,e s,_o f,_ b,o r,i s,_ _";
const TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// GPT-2's character for each byte.
fn byte_alphabet() -> Vec<String> {
    let mut spare = '\u{100}'..;
    let visible = |byte: u8| byte.is_ascii_graphic() || (byte > 160 && byte != 173);
    (0..=255)
        .filter_map(|byte| {
            if visible(byte) {
                Some(char::from(byte))
            } else {
                spare.next()
            }
        })
        .map(String::from)
        .collect()
}

fn tokenizer_json(specials: &[&str], tokens: &[String], merges: &[Vec<String>], byte_level: bool) -> Json {
    let added = specials.iter().zip(0..).map(|(text, id)| {
        json!({"id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let vocab: serde_json::Map<_, _> = tokens
        .iter()
        .zip(0..)
        .map(|(text, id)| (text.clone(), json!(id)))
        .collect();
    let mut tokenizer = json!({
        "added_tokens": Vec::from_iter(added),
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": !byte_level},
    });
    if byte_level {
        tokenizer["pre_tokenizer"] =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    } else {
        tokenizer["normalizer"] = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    }
    tokenizer
}

/// SentencePiece's protocol buffer: field 1 repeats a message of text, score and type.
fn tokenizer_model(specials: usize, tokens: &[String]) -> Vec<u8> {
    let piece = |(id, text): (usize, &String)| {
        let kind = if id == 0 {
            2
        } else if id < specials {
            3
        } else if text.starts_with("<0x") {
            6
        } else {
            1
        };
        let fields = [
            &[0x0a, text.len() as u8],
            text.as_bytes(),
            &[0x15],
            &(-(id as f32)).to_le_bytes(),
            &[0x18, kind],
        ]
        .concat();
        [&[0x0a, fields.len() as u8], &fields[..]].concat()
    };
    tokens.iter().enumerate().flat_map(piece).collect()
}

/// A tokenizer that spells little more than "the", for a model that must be as small as can be.
pub fn smallest() -> Vec<(&'static str, Vec<u8>)> {
    let tokens = ["<unk>", "<s>", "<|im_end|>", "▁", "t", "h", "e", "he"].map(String::from);
    let tokenizer = tokenizer_json(
        &["<unk>", "<s>", "<|im_end|>"],
        &tokens,
        &[vec!["h".into(), "e".into()]],
        false,
    );
    vec![("tokenizer.json", tokenizer.to_string().into())]
}

/// Each file's name and contents.
pub fn files(family: &str) -> Vec<(&'static str, Vec<u8>)> {
    let is_sentencepiece = family.starts_with("ernie");
    let is_gemma = family.starts_with("gemma");
    let byte_level = !is_sentencepiece && !is_gemma;
    let specials: &[&str] = if byte_level {
        &["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    } else {
        &["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
    };
    let space = if byte_level { "Ġ" } else { "▁" };
    let merges: Vec<Vec<String>> = MERGES
        .split(',')
        .map(|pair| pair.split(' ').map(|part| part.replace('_', space)).collect())
        .collect();

    let mut tokens: Vec<String> = specials.iter().map(|&text| text.into()).collect();
    if byte_level {
        tokens.extend(byte_alphabet());
    } else {
        tokens.extend(
            (0..=255)
                .map(|byte| format!("<0x{byte:02X}>"))
                .chain(('a'..='z').chain(['▁']).map(String::from)),
        );
    }
    tokens.extend(merges.iter().map(|pair| pair.concat()));

    let settings = json!({"bos_token": specials[1], "eos_token": specials[2], "add_bos_token": !byte_level, "chat_template": TEMPLATE});
    let vocabulary = match is_sentencepiece {
        true => ("tokenizer.model", tokenizer_model(specials.len(), &tokens)),
        false => (
            "tokenizer.json",
            tokenizer_json(specials, &tokens, &merges, byte_level)
                .to_string()
                .into(),
        ),
    };
    vec![vocabulary, ("tokenizer_config.json", settings.to_string().into())]
}
