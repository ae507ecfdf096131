//! A running `ggmill serve`, and a plain HTTP client for it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Stdio};

use serde_json::Value as Json;

use crate::support::Sandbox;

pub struct Server {
    pub child: Child,
    pub address: String,
    #[cfg_attr(not(unix), allow(dead_code))]
    notes: BufReader<ChildStderr>,
}

pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Answer {
    /// Reads to the end, which the request's HTTP/1.0 makes the end of the body.
    pub fn read(mut stream: impl Read) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            head: head.into(),
            body: body.into(),
        }
    }

    pub fn json(&self) -> Json {
        serde_json::from_str(&self.body).unwrap()
    }

    /// The events of a stream, without any `[DONE]`.
    pub fn chunks(&self) -> Vec<Json> {
        let events = self
            .body
            .split_terminator("\n\n")
            .filter_map(|event| event.strip_prefix("data: "));
        let chunks = events.filter(|&data| data != "[DONE]");
        chunks.map(|data| serde_json::from_str(data).unwrap()).collect()
    }
}

impl Server {
    pub fn start(sandbox: &Sandbox, flags: &str) -> Self {
        let mut command = sandbox.command(&format!("serve --port 0 {flags}"));
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut notes = BufReader::new(child.stderr.take().unwrap());
        let mut said = String::new();
        while !said.contains("http://") {
            assert!(notes.read_line(&mut said).unwrap() > 0, "{said}");
        }
        let address = said.split("http://").nth(1).unwrap().split(' ').next().unwrap().into();
        Self { child, address, notes }
    }

    /// The next line that the server writes to standard error.
    #[cfg(unix)]
    pub fn next_note(&mut self) -> String {
        let mut line = String::new();
        self.notes.read_line(&mut line).unwrap();
        line
    }

    /// `start` is the method and the path, and each of `headers` ends with its line end.
    pub fn send(&self, start: &str, headers: &str, body: impl AsRef<[u8]>) -> TcpStream {
        let body = body.as_ref();
        let head = format!("{start} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        stream
    }

    pub fn get(&self, path: &str, headers: &str) -> Answer {
        Answer::read(self.send(&format!("GET {path}"), headers, ""))
    }

    pub fn post(&self, path: &str, request: &Json) -> Answer {
        Answer::read(self.send(&format!("POST {path}"), "", request.to_string()))
    }

    #[track_caller]
    pub fn ok(&self, path: &str, request: &Json) -> Json {
        let answer = self.post(path, request);
        assert_eq!(answer.status, 200, "{request}: {}", answer.body);
        answer.json()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

/// `base` with the members of `more`.
pub fn with(base: &Json, more: Json) -> Json {
    let mut both = base.clone();
    both.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    both
}
