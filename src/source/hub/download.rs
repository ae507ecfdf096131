//! One file from the Hub into its cache. Every byte that arrives is kept, so a download goes on where it stopped.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use sha2::Digest;
use ureq::http::Method;

use super::client::{Client, Failure, Outlook, header, retrying};
use crate::common::error::{Doing, Error, Result};
use crate::common::progress::{Progress, Unit};

pub(super) struct Download {
    client: Rc<Client>,
    /// Within the Hub.
    url: String,
    /// What messages call the file.
    pub label: PathBuf,
    /// Where the whole file goes. The cache knows it by its digest.
    pub blob: PathBuf,
    lock: PathBuf,
    digest: String,
    pub len: u64,
}

pub(super) fn is_hash(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn digest_of<D: Digest>(prefix: &str, file: &mut File) -> std::io::Result<String> {
    let mut digest = D::new_with_prefix(prefix);
    let mut buffer = vec![0; 1 << 20];
    file.rewind()?;
    while let len @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..len]);
    }
    Ok(hex::encode(digest.finalize()))
}

impl Download {
    /// Asks for the file's digest and size. `cache` is the repository's folder.
    pub fn new(client: Rc<Client>, url: String, label: PathBuf, cache: &Path, progress: &dyn Progress) -> Result<Self> {
        let head = retrying(progress, |_| true, || client.request(Method::HEAD, &url, None));
        let head = head.map_err(|reason| Error::file(&label, reason))?;
        let tag = header(&head, "x-linked-etag").or(header(&head, "etag"));
        let digest = tag
            .map(|tag| tag.trim_start_matches("W/").trim_matches('"').to_owned())
            .filter(|tag| is_hash(tag))
            // A plain web server as a mirror gives no digest. The address has the commit in it, so it will do as a name.
            .unwrap_or_else(|| hex::encode(&sha2::Sha256::digest(&url)[..16]));
        let len = header(&head, "x-linked-size")
            .or(header(&head, "content-length"))
            .and_then(|len| len.parse().ok());
        let len = len.ok_or_else(|| Error::file(&label, "the Hub does not give its size"))?;
        // Where huggingface_hub has its lock for the same file.
        let lock = cache
            .with_file_name(".locks")
            .join(cache.file_name().unwrap_or_default())
            .join(format!("{digest}.lock"));
        Ok(Self {
            client,
            url,
            label,
            blob: cache.join("blobs").join(&digest),
            lock,
            digest,
            len,
        })
    }

    fn partial(&self) -> PathBuf {
        self.blob.with_extension("incomplete")
    }

    /// Bytes that are still to come.
    pub fn remaining(&self) -> u64 {
        if self.blob.exists() {
            0
        } else {
            self.len
                .saturating_sub(self.partial().metadata().map_or(0, |file| file.len()))
        }
    }

    /// Waits until no other program is fetching the file. Then it is this one's turn for as long as the result lives.
    fn take_turn(&self, progress: &dyn Progress) -> Result<File> {
        for folder in [&self.lock, &self.blob].into_iter().filter_map(|path| path.parent()) {
            fs::create_dir_all(folder).doing("create the folder", folder)?;
        }
        let lock = File::options()
            .append(true)
            .create(true)
            .open(&self.lock)
            .doing("create", &self.lock)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            progress.note(&format!(
                "waiting for another program that is fetching {}",
                self.label.display()
            ));
            lock.lock().doing("lock", &self.lock)?;
        }
        Ok(lock)
    }

    /// Passes the bytes in `range` to `take` as they arrive, each of them once.
    fn stream(
        &self,
        mut range: Range<u64>,
        progress: &dyn Progress,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = vec![0; 1 << 18];
        let mut attempt = || {
            let start = range.start;
            let wanted = (range != (0..self.len)).then(|| match range.end == self.len {
                true => format!("bytes={start}-"),
                false => format!("bytes={start}-{}", range.end - 1),
            });
            let response = self.client.request(Method::GET, &self.url, wanted.as_deref())?;
            // A server that knows no ranges sends the whole file.
            let given = header(&response, "content-range")
                .and_then(|given| given.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok());
            let mut position = if response.status() == 206 {
                given.unwrap_or(start)
            } else {
                0
            };
            if position > start {
                return Err(Failure::new(
                    Outlook::Final,
                    "the Hub sends another part of the file than was asked for",
                ));
            }
            let mut body = response.into_body().into_reader();
            while !range.is_empty() {
                let read = body.read(&mut buffer).and_then(|len| {
                    if len > 0 {
                        Ok(len)
                    } else {
                        Err(std::io::ErrorKind::UnexpectedEof.into())
                    }
                });
                let len = read.map_err(|error| {
                    let outlook = if range.start > start {
                        Outlook::Advancing
                    } else {
                        Outlook::Passing(None)
                    };
                    Failure {
                        outlook,
                        ..ureq::Error::from(error).into()
                    }
                })?;
                let [from, to] =
                    [range.start, range.end].map(|edge| edge.saturating_sub(position).min(len as u64) as usize);
                take(&buffer[from..to])?;
                range.start += (to - from) as u64;
                position += len as u64;
            }
            // Reading the end lets the connection serve the next request.
            let _nothing_is_lost =
                (position == range.end && given.is_some() || position == self.len).then(|| body.read(&mut buffer));
            Ok(())
        };
        retrying(progress, |_| true, &mut attempt).map_err(|reason| match progress.is_cancelled() {
            true => Error::Cancelled,
            false => Error::file(&self.label, reason),
        })
    }

    /// The part that has arrived, made at least `len` long.
    fn extend_to(&self, len: u64, progress: &dyn Progress, report: impl Fn(u64) -> Result<()>) -> Result<File> {
        let path = self.partial();
        let mut file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(&path)
            .doing("create", &path)?;
        let kept = file.metadata().doing("open", &path)?.len();
        if kept < len {
            self.stream(kept..len, progress, |bytes| {
                report(bytes.len() as u64)?;
                file.write_all(bytes).doing("write", &path)
            })?;
        }
        Ok(file)
    }

    /// Fills `bytes` from `start` in the file. What continues the part that has arrived is kept too.
    pub fn read(&self, start: u64, bytes: &mut [u8], progress: &dyn Progress) -> Result<()> {
        let _turn = self.take_turn(progress)?;
        let end = start + bytes.len() as u64;
        let mut file = if self.blob.exists() {
            File::open(&self.blob).doing("open", &self.blob)?
        } else if start <= self.len - self.remaining() {
            self.extend_to(end, progress, |_| Ok(()))?
        } else {
            let mut rest = bytes;
            return self.stream(start..end, progress, |part| {
                rest.write_all(part).doing("fetch", &self.label)
            });
        };
        file.seek(std::io::SeekFrom::Start(start))
            .and_then(|_| file.read_exact(bytes))
            .doing("read", &self.blob)
    }

    /// Large files go by their SHA-256, and small ones by a SHA-1: Git's, of a header and the contents.
    fn is_intact(&self, file: &mut File) -> std::io::Result<bool> {
        let is = |digest: String| digest.eq_ignore_ascii_case(&self.digest);
        Ok(file.metadata()?.len() == self.len
            && match self.digest.len() {
                64 => is(digest_of::<sha2::Sha256>("", file)?),
                40 => {
                    is(digest_of::<sha1::Sha1>(&format!("blob {}\0", self.len), file)?)
                        || is(digest_of::<sha1::Sha1>("", file)?)
                }
                _ => true,
            })
    }

    /// Makes the blob exist, whole and checked. It is still this program's turn for as long as the result lives.
    pub fn complete(&self, progress: &dyn Progress) -> Result<File> {
        let turn = self.take_turn(progress)?;
        if self.blob.exists() {
            return Ok(turn);
        }
        let partial = self.partial();
        progress.begin(
            &format!("Fetching {}", self.label.display()),
            self.remaining(),
            Unit::Bytes,
        );
        let file = self.extend_to(self.len, progress, |len| progress.step(len));
        progress.end();
        let mut file = file?;
        if !self.is_intact(&mut file).doing("read", &partial)? {
            fs::remove_file(&partial).doing("remove", &partial)?;
            let digest = if self.digest.len() == 64 { "SHA-256" } else { "digest" };
            return Err(Error::file(
                &self.label,
                format!("the download does not match its {digest}, and was discarded; try again"),
            ));
        }
        file.sync_all()
            .and_then(|()| fs::rename(&partial, &self.blob))
            .doing("write", &self.blob)?;
        Ok(turn)
    }
}
