//! A Hub on loopback, with one repository, that misbehaves on request and records what it was asked.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;

use crate::support::sha256;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// Files of weights have more bytes than this, and a fault strikes after this many.
pub const MIDWAY: usize = 50_000;

/// What happens to a request for more than [`MIDWAY`] bytes.
#[derive(Clone, Copy)]
pub enum Fault {
    Cut,
    Stall,
    /// With this `Retry-After`.
    TooMany(u32),
    /// With this `RateLimit`.
    OverQuota(&'static str),
    Forbidden,
    /// The host that stores the file no longer takes the signature in its address.
    ExpiredAddress,
    /// The token runs out, and from then on only this one opens the repository.
    ExpiredToken(&'static str),
    Corrupt,
}

pub struct Request {
    pub path: String,
    pub token: Option<String>,
    /// The part of a file that was sent.
    pub sent: Range<usize>,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub faults: VecDeque<Fault>,
    /// The repository is gated, and this opens it.
    pub token: Option<&'static str>,
    /// The address of the host that downloads are sent on to.
    pub store: Option<String>,
    pub ignores_ranges: bool,
    /// In place of each file's digest.
    pub tag: Option<&'static str>,
    /// No response to a request for a range has more bytes than this.
    pub max_range: Option<usize>,
    /// The size that a HEAD gives for every file.
    pub claimed_len: Option<u64>,
    /// A login renews the token in this file when it runs out.
    pub token_file: Option<PathBuf>,
    pub requests: Vec<Request>,
}

pub struct MockHub {
    pub address: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct Response {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    /// Of the body within its file.
    start: Option<usize>,
    fault: Option<Fault>,
}

fn bare(status: u16, header: &'static str, value: impl ToString) -> Response {
    Response {
        status,
        headers: vec![(header, value.to_string())],
        ..Response::default()
    }
}

impl State {
    fn answer(&mut self, is_head: bool, path: &str, headers: &BTreeMap<String, String>) -> Response {
        if path.contains("/mill/old/") {
            return bare(307, "Location", path.replace("/mill/old/", "/mill/toy/"));
        } else if !path.contains("/mill/toy/") {
            return bare(401, "X-Error-Code", "RepoNotFound");
        }
        if let Some(revision) = path.strip_prefix("/api/models/mill/toy/revision/") {
            if !["main", "v1", COMMIT].contains(&revision) {
                return bare(404, "X-Error-Code", "RevisionNotFound");
            }
            let siblings = Vec::from_iter(self.files.keys().map(|name| json!({"rfilename": name})));
            let body = json!({"sha": COMMIT, "siblings": siblings}).to_string().into();
            return Response {
                status: 200,
                body,
                ..Response::default()
            };
        }
        if self
            .token
            .is_some_and(|token| headers.get("authorization") != Some(&format!("Bearer {token}")))
        {
            return bare(401, "X-Error-Code", "GatedRepo");
        }
        let file = &self.files[path.split_once(&format!("{COMMIT}/")).unwrap().1];
        let digest = format!("\"{}\"", self.tag.map_or(sha256(file), String::from));
        if let Some(store) = &self.store {
            let mut response = bare(302, "Location", format!("{store}{path}"));
            response.headers.push(("X-Linked-Etag", digest));
            // The Hub gives this only for large files.
            response
                .headers
                .extend((file.len() > MIDWAY).then(|| ("X-Linked-Size", file.len().to_string())));
            return response;
        }

        let mut response = bare(200, "ETag", digest);
        if let Some(len) = self.claimed_len {
            response.headers.push(("X-Linked-Size", len.to_string()));
        }
        let mut part = 0..file.len();
        if let Some(range) = headers.get("range").filter(|_| !self.ignores_ranges) {
            let (first, last) = range.trim_start_matches("bytes=").split_once('-').unwrap();
            part = first.parse().unwrap()..last.parse().map_or(file.len(), |last: usize| last + 1);
            part.end = part.end.min(part.start + self.max_range.unwrap_or(file.len()));
            response.status = 206;
            response.headers.push((
                "Content-Range",
                format!("bytes {first}-{}/{}", part.end - 1, file.len()),
            ));
        }
        response.body = file[part.clone()].to_vec();
        response.start = (!is_head).then_some(part.start);
        response.fault = (!is_head && part.len() > MIDWAY)
            .then(|| self.faults.pop_front())
            .flatten();
        match response.fault {
            Some(Fault::TooMany(seconds)) => return bare(429, "Retry-After", seconds),
            Some(Fault::Forbidden) => return bare(403, "X-Error-Code", "GatedRepo"),
            Some(Fault::OverQuota(quotas)) => return bare(429, "RateLimit", quotas),
            Some(Fault::ExpiredAddress) => return bare(403, "Server", "storage"),
            Some(Fault::ExpiredToken(next)) => {
                self.token = Some(next);
                if let Some(file) = &self.token_file {
                    std::fs::write(file, next).unwrap();
                }
                return bare(401, "X-Error-Message", "Invalid credentials in Authorization header");
            }
            Some(Fault::Corrupt) => response.body[MIDWAY] ^= 1,
            _ => {}
        }
        response
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let words = Vec::from_iter(lines[0].split(' '));
    let headers = lines.iter().filter_map(|line| line.split_once(": "));
    let headers = BTreeMap::from_iter(headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())));

    let mut state = state.lock().unwrap();
    let response = state.answer(words[0] == "HEAD", words[1], &headers);
    let len = match response.fault {
        _ if words[0] == "HEAD" => 0,
        Some(Fault::Cut | Fault::Stall) => MIDWAY,
        _ => response.body.len(),
    };
    let sent = response.start.map_or(0..0, |start| start..start + len);
    state.requests.push(Request {
        path: words[1].into(),
        token: headers.get("authorization").cloned(),
        sent,
    });
    drop(state);

    let mut head = format!(
        "HTTP/1.1 {} X\r\nConnection: close\r\nContent-Length: {}\r\n",
        response.status,
        response.body.len()
    );
    head.extend(
        response
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n")),
    );
    stream.write_all(&[head.as_bytes(), b"\r\n", &response.body[..len]].concat())?;
    if let Some(Fault::Stall) = response.fault {
        let _until_the_client_leaves = stream.read(&mut [0])?;
    }
    Ok(())
}

impl MockHub {
    /// The repository is `mill/toy`, which was once `mill/old`.
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State {
            files,
            ..State::default()
        }));
        let shared = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                std::thread::spawn(move || serve(stream, &state));
            }
        });
        Self { address, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// How many bytes of the files whose names end so it has sent.
    pub fn sent(&self, ending: &str) -> usize {
        self.state()
            .requests
            .iter()
            .filter(|request| request.path.ends_with(ending))
            .map(|request| request.sent.len())
            .sum()
    }
}
