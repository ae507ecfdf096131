//! Tests how `ggmill serve` handles bad requests, access control, a full queue, disconnects and shutdown.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::served::*;
use crate::support::*;

/// Starts a streamed request that would hold its slot for minutes, and returns once it has the slot.
fn occupy(server: &Server) -> TcpStream {
    let request = json!({"prompt": "a", "ignore_eos": true, "stream": true});
    let mut stream = server.send("POST /completion", "", request.to_string());
    stream.read_exact(&mut [0; 200]).unwrap();
    stream
}

#[test]
fn a_bad_request_gets_a_4xx_that_names_the_field() {
    let server = Server::start(&Sandbox::llama(), "-m toy.gguf -c 64");
    let good = json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1});
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let schema = |schema| json!({"response_format": {"type": "json_object", "schema": schema}});
    for (change, field) in [
        (json!({"messages": null}), "messages"),
        (json!({"messages": [7]}), "messages[0]"),
        (json!({"messages": [{"role": "user"}]}), "messages[0].content"),
        (
            json!({"messages": [{"role": "cook", "content": ""}]}),
            "messages[0].role",
        ),
        (
            json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
            "messages[0].content[0].type",
        ),
        (
            json!({"messages": [{"role": "user", "content": "a".repeat(99)}]}),
            "messages",
        ),
        (
            json!({"messages": [{"role": "user", "content": "a".repeat(1 << 20)}]}),
            "messages",
        ),
        (json!({"temperature": "hot"}), "temperature"),
        (json!({"top_p": 95}), "top_p"),
        (json!({"max_tokens": 1.5}), "max_tokens"),
        (json!({"n": 0}), "n"),
        (json!({"stop": [1]}), "stop"),
        (json!({"logit_bias": {"99999": 1}}), "logit_bias"),
        (json!({"top_logprobs": 3}), "top_logprobs"),
        (json!({"mirostat": 2}), "mirostat"),
        (json!({"grammar": "root ::= x"}), "grammar"),
        (json!({"temprature": 1}), "temprature"),
        (json!({"tools": tools}), "tools"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"response_format": {"type": "yaml"}}), "response_format.type"),
        (schema(json!({"type": "word"})), "response_format"),
        (schema(json!({"$ref": "#/nowhere"})), "response_format"),
        (
            schema(json!({"type": "integer", "minimum": 2, "maximum": 1})),
            "response_format",
        ),
        (
            json!({"chat_template_kwargs": {"enable_thinking": "no"}}),
            "chat_template_kwargs.enable_thinking",
        ),
    ] {
        let answer = server.post("/v1/chat/completions", &with(&good, change));
        assert_eq!((answer.status, &answer.json()["error"]["param"]), (400, &json!(field)));
    }
    for prompt in [
        json!(""),
        json!([]),
        json!([99999]),
        json!([[1], 2]),
        json!(vec!["a"; 257]),
    ] {
        let answer = server.post("/v1/completions", &json!({"prompt": prompt}));
        assert_eq!(answer.json()["error"]["param"], "prompt");
    }
    for (path, request, field) in [
        (
            "/v1/completions",
            json!({"prompt": "a", "n": 256, "logprobs": 100}),
            "logprobs",
        ),
        ("/tokenize", json!({"content": "a".repeat(2 << 20)}), "content"),
        ("/detokenize", json!({"tokens": [99999]}), "tokens"),
    ] {
        assert_eq!(server.post(path, &request).json()["error"]["param"], field);
    }
    for body in [&b""[..], b"{", b"[]", b"{\"prompt\": \"\xff\"}", &[b'['; 9999]] {
        assert_eq!(Answer::read(server.send("POST /completion", "", body)).status, 400);
    }
    let mut stream = TcpStream::connect(&server.address).unwrap();
    write!(stream, "POST /tokenize HTTP/1.0\r\nContent-Length: 9000000\r\n\r\n").unwrap();
    assert_eq!(Answer::read(stream).status, 413);
    assert_eq!(
        ["/nothing", "/completion"].map(|path| server.get(path, "").status),
        [404, 405]
    );

    let harmless = json!({"model": "any", "user": "a", "typical_p": 1.0, "mirostat": 0, "stop": null});
    let marked = format!("\u{feff}{}", with(&good, harmless));
    assert_eq!(
        Answer::read(server.send("POST /chat/completions", "", marked)).status,
        200
    );
}

#[test]
fn only_named_callers_get_in() {
    let sandbox = Sandbox::llama();
    sandbox.write("keys.txt", "\u{feff}one\r\n\r\n");
    let flags = "-m toy.gguf --api-key-file keys.txt --api-key two --cors-origins http://app.test/";
    let server = Server::start(&sandbox, flags);
    assert!(server.address.starts_with("127.0.0.1:"));
    for (path, headers, status) in [
        ("/health", "", 200),
        ("/props", "", 401),
        ("/props", "Authorization: Bearer \r\n", 401),
        ("/props", "Authorization: Bearer on\r\n", 401),
        ("/props", "Authorization: bearer one\r\n", 200),
        ("/props", "X-Api-Key: two\r\n", 200),
        ("/health", "Host: localhost:1\r\n", 200),
        ("/health", "Host: [::1]:1\r\n", 200),
        ("/health", "Host: localhost.other.test\r\n", 403),
        ("/health", "Origin: http://other.test\r\n", 403),
        ("/health", "Origin: null\r\n", 403),
    ] {
        let answer = server.get(path, headers);
        assert_eq!(answer.status, status, "{headers}");
        assert!(!answer.head.contains("access-control"));
    }
    let asking = "Origin: http://app.test\r\nAccess-Control-Request-Headers: authorization\r\n";
    assert_mentions(
        &Answer::read(server.send("OPTIONS /completion", asking, "")).head,
        &["200", "allow-origin: http://app.test", "allow-headers: authorization"],
    );

    let port = server.address.rsplit(':').next().unwrap();
    sandbox.refuses(1, &format!("serve -m toy.gguf --port {port}"), &["cannot listen", port]);
    sandbox.write("keys.txt", "\n");
    sandbox.refuses(1, "serve -m toy.gguf --api-key-file keys.txt", &["keys.txt", "no key"]);
    sandbox.refuses(1, "serve -m toy.gguf --port 0 -c 1000000000000", &["memory", "-c"]);
}

#[test]
fn waiting_is_bounded_and_a_hang_up_frees_the_slot() {
    let sandbox = Sandbox::llama();
    let short = json!({"prompt": "b", "n_predict": 1});
    for (flags, status) in [("--max-queue 0", 429), ("--max-wait 1", 503)] {
        let server = Server::start(&sandbox, &format!("-m toy.gguf -np 1 -c 200000 {flags}"));
        let stream = occupy(&server);
        assert_eq!(server.post("/completion", &short).status, status);
        drop(stream);
        assert!((0..1000).any(|_| server.post("/completion", &short).status == 200));
    }

    // One that is not streamed has been sent nothing when it leaves.
    let server = Server::start(&sandbox, "-m toy.gguf -np 1 -c 200000 --max-wait 1");
    let endless = json!({"prompt": "a", "ignore_eos": true});
    let stream = server.send("POST /completion", "", endless.to_string());
    assert!((0..1000).any(|_| server.post("/completion", &short).status == 503));
    drop(stream);
    assert!((0..3).any(|_| server.post("/completion", &short).status == 200));
}

#[test]
#[cfg(unix)]
fn sigterm_lets_a_reply_finish() {
    let mut server = Server::start(&Sandbox::llama(), "-m toy.gguf -c 3000");
    let mut stream = occupy(&server);
    let process = rustix::process::Pid::from_child(&server.child);
    rustix::process::kill_process(process, rustix::process::Signal::TERM).unwrap();
    let mut rest = Vec::new();
    stream.read_to_end(&mut rest).unwrap();
    assert_mentions(&String::from_utf8_lossy(&rest), &[r#""tokens_predicted":3000"#]);
    assert!(server.child.wait().unwrap().success());
}
