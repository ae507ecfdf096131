//! A mock of the Hugging Face Hub on loopback, for tests of downloading. It serves one repository, `mill/toy`, injects
//! the faults that a test queues, and records every request.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;

use crate::support::sha256;

/// The commit that every known revision of the repository resolves to.
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// The number of bytes into a response at which a fault occurs. Only weight files are larger than this.
pub const MIDWAY: usize = 50_000;

/// A failure to inject into a download of more than [`MIDWAY`] bytes.
#[derive(Clone, Copy)]
pub enum Fault {
    /// The connection closes partway through the body.
    Cut,
    /// The body stops partway, and the connection stays open.
    Stall,
    /// The response is a 429 whose `Retry-After` header has this many seconds.
    TooMany(u32),
    /// The response is a 429 with this `RateLimit` header.
    OverQuota(&'static str),
    /// The response is a 403 that says the repository is gated.
    Forbidden,
    /// The storage host answers 403, as it does when a signed URL has expired.
    ExpiredAddress,
    /// The access token expires with a 401, and from then on only the given token is accepted.
    ExpiredToken(&'static str),
    /// One bit of the body is flipped.
    Corrupt,
}

/// The record of one request that the mock answered.
pub struct Request {
    pub path: String,
    /// The value of the `Authorization` header.
    pub token: Option<String>,
    /// The range of the file's bytes that was sent.
    pub sent: Range<usize>,
}

/// The mock's files, its settings and its log. Tests reach it through [`MockHub::state`].
#[derive(Default)]
pub struct State {
    /// The contents of each file, by its path in the repository.
    pub files: BTreeMap<String, Vec<u8>>,
    /// The faults still to inject, one for each large download.
    pub faults: VecDeque<Fault>,
    /// If set, the repository is gated and requires this access token.
    pub token: Option<&'static str>,
    /// If set, downloads are redirected to the storage host at this URL.
    pub store: Option<String>,
    /// Whether a `Range` request gets the whole file, as on some mirrors.
    pub ignores_ranges: bool,
    /// If set, this is every file's ETag in place of its SHA-256.
    pub tag: Option<&'static str>,
    /// No response to a request for a range has more bytes than this.
    pub max_range: Option<usize>,
    /// The size that a HEAD gives for every file.
    pub claimed_len: Option<u64>,
    /// If set, [`Fault::ExpiredToken`] writes the new token to this file, as a fresh login would.
    pub token_file: Option<PathBuf>,
    /// Every request so far, oldest first.
    pub requests: Vec<Request>,
}

/// A handle to a running mock, whose `address` is the URL to put in `HF_ENDPOINT`.
pub struct MockHub {
    pub address: String,
    state: Arc<Mutex<State>>,
}

/// An HTTP response that has not been sent yet.
#[derive(Default)]
struct Response {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    /// The offset of the body within its file, if the response is a download.
    start: Option<usize>,
    fault: Option<Fault>,
}

/// Builds a response with one header and no body.
fn empty_response(status: u16, header: &'static str, value: impl ToString) -> Response {
    Response {
        status,
        headers: vec![(header, value.to_string())],
        ..Response::default()
    }
}

impl State {
    /// Routes a request to the revision API or to a file, and applies the next fault if one is due.
    fn answer(&mut self, is_head: bool, path: &str, headers: &BTreeMap<String, String>) -> Response {
        if path.contains("/mill/old/") {
            return empty_response(307, "Location", path.replace("/mill/old/", "/mill/toy/"));
        } else if !path.contains("/mill/toy/") {
            return empty_response(401, "X-Error-Code", "RepoNotFound");
        }
        if let Some(revision) = path.strip_prefix("/api/models/mill/toy/revision/") {
            if !["main", "v1", COMMIT].contains(&revision) {
                return empty_response(404, "X-Error-Code", "RevisionNotFound");
            }
            let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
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
            return empty_response(401, "X-Error-Code", "GatedRepo");
        }
        let file = &self.files[path.split_once(&format!("{COMMIT}/")).unwrap().1];
        let digest = format!("\"{}\"", self.tag.map_or(sha256(file), String::from));
        if let Some(store) = &self.store {
            let mut response = empty_response(302, "Location", format!("{store}{path}"));
            response.headers.push(("X-Linked-Etag", digest));
            // The Hub gives this only for large files.
            if file.len() > MIDWAY {
                response.headers.push(("X-Linked-Size", file.len().to_string()));
            }
            return response;
        }

        let mut response = empty_response(200, "ETag", digest);
        if let Some(len) = self.claimed_len {
            response.headers.push(("X-Linked-Size", len.to_string()));
        }
        let mut part = 0..file.len();
        if let Some(range) = headers.get("range")
            && !self.ignores_ranges
        {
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
        if !is_head {
            response.start = Some(part.start);
            if part.len() > MIDWAY {
                response.fault = self.faults.pop_front();
            }
        }
        match response.fault {
            Some(Fault::TooMany(seconds)) => return empty_response(429, "Retry-After", seconds),
            Some(Fault::Forbidden) => return empty_response(403, "X-Error-Code", "GatedRepo"),
            Some(Fault::OverQuota(quotas)) => return empty_response(429, "RateLimit", quotas),
            Some(Fault::ExpiredAddress) => return empty_response(403, "Server", "storage"),
            Some(Fault::ExpiredToken(next)) => {
                self.token = Some(next);
                if let Some(file) = &self.token_file {
                    std::fs::write(file, next).unwrap();
                }
                return empty_response(401, "X-Error-Message", "Invalid credentials in Authorization header");
            }
            Some(Fault::Corrupt) => response.body[MIDWAY] ^= 1,
            _ => {}
        }
        response
    }
}

/// Handles one connection: reads a request, records it, and writes the response.
fn serve(mut stream: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let words: Vec<_> = lines[0].split(' ').collect();
    let (method, path) = (words[0], words[1]);
    let headers = lines.iter().filter_map(|line| line.split_once(": "));
    let headers: BTreeMap<_, _> = headers
        .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        .collect();

    let mut state = state.lock().unwrap();
    let response = state.answer(method == "HEAD", path, &headers);
    let len = match response.fault {
        _ if method == "HEAD" => 0,
        Some(Fault::Cut | Fault::Stall) => MIDWAY,
        _ => response.body.len(),
    };
    let sent = response.start.map_or(0..0, |start| start..start + len);
    state.requests.push(Request {
        path: path.into(),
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
    /// Starts serving `files` as `mill/toy`. The name `mill/old` redirects there, as after a rename.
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

    /// Locks the mock's state. No request is answered until the guard is dropped.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Returns the total bytes sent of the files whose paths end with `ending`.
    pub fn sent(&self, ending: &str) -> usize {
        self.state()
            .requests
            .iter()
            .filter(|request| request.path.ends_with(ending))
            .map(|request| request.sent.len())
            .sum()
    }
}
