//! One file from the Hub into its cache. Every byte that arrives is kept, so a download goes on where it stopped.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use sha2::Digest;
use ureq::http::Method;

use super::client::{Client, Failure, Outlook, header, retrying};
use super::environment;
use crate::common::error::{Error, IoContext, Result};
use crate::common::progress::{Progress, Unit};
use crate::sys::atomic::{self, PendingFile};
use crate::sys::bytes::Bytes;
use crate::sys::os;

/// The Hub's storage refuses to send more than 50 GB in one response, but sends a file of any size in ranges.
const MAX_RANGE_BYTES: u64 = 2 << 30;

pub(super) struct Download {
    client: Rc<Client>,
    /// Within the Hub.
    url: String,
    /// What messages call the file.
    pub label: PathBuf,
    /// Where the whole file goes. The cache knows it by its digest.
    blob: PathBuf,
    /// Where the snapshot has the file: a link to the blob or, on a file system without links, the file itself.
    pub pointer: PathBuf,
    lock: PathBuf,
    digest: String,
    pub len: u64,
}

pub(super) fn is_hash(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn digest_of<D: Digest>(prefix: &str, file: &mut File) -> io::Result<String> {
    let mut digest = D::new_with_prefix(prefix);
    let mut buffer = vec![0; 1 << 20];
    file.rewind()?;
    while let len @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..len]);
    }
    Ok(hex::encode(digest.finalize()))
}

pub(super) fn create_parent(path: &Path) -> Result<()> {
    match path.parent() {
        Some(folder) => fs::create_dir_all(folder).io_context("create the folder", folder),
        None => Ok(()),
    }
}

fn open_or_create(path: &Path) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    options.open(path).io_context("create", path)
}

/// The `Range` header that asks for the start of `wanted`, in a file of `len` bytes. A small file needs none.
fn range_header(wanted: &Range<u64>, len: u64) -> Option<String> {
    let end = wanted.end.min(wanted.start.saturating_add(MAX_RANGE_BYTES));
    if wanted.start == 0 && end == len {
        return None;
    }
    Some(format!("bytes={}-{}", wanted.start, end - 1))
}

/// The part of a file that a `Content-Range` header describes.
fn content_range(text: &str) -> Option<Range<u64>> {
    let (range, _len) = text.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some(first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?)
}

impl Download {
    /// Asks for the file's digest and size. `cache` is the repository's folder.
    pub fn new(
        client: Rc<Client>,
        url: String,
        label: PathBuf,
        cache: &Path,
        pointer: PathBuf,
        progress: &dyn Progress,
    ) -> Result<Self> {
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
            pointer,
            lock,
            digest,
            len,
        })
    }

    fn partial(&self) -> PathBuf {
        self.blob.with_extension("incomplete")
    }

    /// Where the cache has the whole file, if it does.
    pub fn cached(&self) -> Option<&Path> {
        [self.pointer.as_path(), &self.blob]
            .into_iter()
            .find(|path| path.exists())
    }

    /// Bytes that are still to come.
    pub fn remaining(&self) -> u64 {
        if self.cached().is_some() {
            0
        } else {
            self.len
                .saturating_sub(self.partial().metadata().map_or(0, |file| file.len()))
        }
    }

    /// Waits until no other program is fetching the file. Then it is this one's turn for as long as the result lives.
    fn take_turn(&self, progress: &dyn Progress) -> Result<File> {
        create_parent(&self.lock)?;
        create_parent(&self.blob)?;
        // Windows locks a file only through a handle that may read or write it. One that may only append will not do.
        let lock = open_or_create(&self.lock)?;
        // Any other error means that the file system has no locks. Programs then write the same bytes to the same places.
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            progress.note(&format!(
                "waiting for another program that is fetching {}",
                self.label.display()
            ));
            lock.lock().io_context("lock", &self.lock)?;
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
        while !range.is_empty() {
            if let Err(reason) = retrying(progress, |_| true, || self.request_part(&mut range, &mut take)) {
                if progress.is_cancelled() {
                    return Err(Error::Cancelled);
                }
                return Err(Error::file(&self.label, reason));
            }
        }
        Ok(())
    }

    /// Makes one request, and moves the start of `wanted` past the bytes that it brings.
    /// Each request starts at the Hub, and so gets a freshly signed address.
    fn request_part(&self, wanted: &mut Range<u64>, take: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<(), Failure> {
        let start = wanted.start;
        let range = range_header(wanted, self.len);
        let response = self.client.request(Method::GET, &self.url, range.as_deref())?;
        let sent = if response.status() == 206 {
            let given = header(&response, "content-range").and_then(content_range);
            given.unwrap_or(start..wanted.end)
        } else {
            // A server that knows no ranges sends the whole file.
            0..self.len
        };
        if !sent.contains(&start) {
            return Err(Failure::new(
                Outlook::Final,
                "the Hub sends another part of the file than was asked for",
            ));
        }
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 18];
        let mut position = sent.start;
        while position < sent.end.min(wanted.end) {
            let read = match body.read(&mut buffer) {
                Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
                other => other,
            };
            let len = read.map_err(|error| {
                let outlook = if wanted.start > start {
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
                [wanted.start, wanted.end].map(|edge| edge.saturating_sub(position).min(len as u64) as usize);
            take(&buffer[from..to])?;
            wanted.start += (to - from) as u64;
            position += len as u64;
        }
        if position == sent.end {
            // Reading the end lets the connection serve the next request.
            let _nothing_is_lost = body.read(&mut buffer);
        }
        Ok(())
    }

    /// The part that has arrived, made at least `len` long.
    fn extend_to(&self, len: u64, progress: &dyn Progress, report: impl Fn(u64) -> Result<()>) -> Result<File> {
        let path = self.partial();
        let mut file = open_or_create(&path)?;
        let kept = file.seek(SeekFrom::End(0)).io_context("open", &path)?;
        if kept < len {
            self.stream(kept..len, progress, |bytes| {
                report(bytes.len() as u64)?;
                file.write_all(bytes).io_context("write", &path)
            })?;
        }
        Ok(file)
    }

    /// Fills `bytes` from `start` in the file. What continues the part that has arrived is kept too.
    pub fn read(&self, start: u64, bytes: &mut [u8], progress: &dyn Progress) -> Result<()> {
        let _turn = self.take_turn(progress)?;
        let end = start + bytes.len() as u64;
        let mut file = if let Some(path) = self.cached() {
            File::open(path).io_context("open", path)?
        } else if start <= self.len - self.remaining() {
            self.extend_to(end, progress, |_| Ok(()))?
        } else {
            let mut rest = bytes;
            return self.stream(start..end, progress, |part| {
                rest.write_all(part).io_context("fetch", &self.label)
            });
        };
        file.seek(SeekFrom::Start(start))
            .and_then(|_| file.read_exact(bytes))
            .io_context("read", &self.blob)
    }

    /// Large files go by their SHA-256, and small ones by a SHA-1: Git's, of a header and the contents.
    fn is_intact(&self, file: &mut File) -> io::Result<bool> {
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

    /// Makes the snapshot have the file, whole and checked.
    pub fn complete(&self, progress: &dyn Progress) -> Result<()> {
        // The turn lasts until the link is made, or this could remove one that another program has just made.
        let _turn = self.take_turn(progress)?;
        if self.pointer.exists() {
            return Ok(());
        }
        let is_new = !self.blob.exists();
        if is_new {
            self.fetch_blob(progress)?;
        }
        create_parent(&self.pointer)?;
        let _may_dangle = fs::remove_file(&self.pointer);
        let is_linked = !environment::forbids_links() && os::link(&self.blob_from_pointer(), &self.pointer).is_ok();
        // A program that takes no turns may have been quicker.
        if is_linked || self.pointer.exists() {
            return Ok(());
        }
        // With no links, huggingface_hub moves a new blob, and copies an older one, which other snapshots may lead to.
        if is_new {
            return fs::rename(&self.blob, &self.pointer).io_context("write", &self.pointer);
        }
        atomic::check_free_space(&self.pointer, self.len)?;
        PendingFile::write_whole(&self.pointer, &Bytes::map(&self.blob)?)
    }

    /// The blob's path from the pointer's folder. A relative link still holds when the cache is moved.
    fn blob_from_pointer(&self) -> PathBuf {
        let mut path = PathBuf::new();
        for folder in self.pointer.ancestors().skip(1) {
            if let Ok(rest) = self.blob.strip_prefix(folder) {
                return path.join(rest);
            }
            path.push("..");
        }
        self.blob.clone()
    }

    fn fetch_blob(&self, progress: &dyn Progress) -> Result<()> {
        let partial = self.partial();
        progress.begin(
            &format!("Fetching {}", self.label.display()),
            self.remaining(),
            Unit::Bytes,
        );
        let file = self.extend_to(self.len, progress, |len| progress.step(len));
        progress.end();
        let mut file = file?;
        if !self.is_intact(&mut file).io_context("read", &partial)? {
            fs::remove_file(&partial).io_context("remove", &partial)?;
            let digest = if self.digest.len() == 64 { "SHA-256" } else { "digest" };
            return Err(Error::file(
                &self.label,
                format!("the download does not match its {digest}, and was discarded; try again"),
            ));
        }
        crate::sys::sync::to_disk(&file)
            .and_then(|()| fs::rename(&partial, &self.blob))
            .io_context("write", &self.blob)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_request_asks_for_more_than_the_hubs_storage_sends() {
        // This is MAX_HTTP_DOWNLOAD_SIZE in huggingface_hub.
        const LIMIT: u64 = 50_000_000_000;
        for len in [LIMIT + 1, 10 * LIMIT] {
            let mut wanted = 0..len;
            while !wanted.is_empty() {
                let asked = range_header(&wanted, len).unwrap();
                let sent = content_range(&format!("{}/{len}", asked.replace('=', " "))).unwrap();
                assert!(sent.start == wanted.start && sent.end <= len && sent.end - sent.start < LIMIT);
                wanted.start = sent.end;
            }
        }
        assert_eq!(range_header(&(0..1000), 1000), None);
    }
}
