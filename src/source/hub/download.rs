//! Downloads one file from the Hub into the cache, in a way that can be resumed.
//!
//! Bytes are appended to `blobs/DIGEST.incomplete` as they arrive, so a download that is interrupted continues where it
//! stopped, in this run or a later one. The finished file is checked against its digest, renamed to `blobs/DIGEST`, and
//! linked into the snapshot folder. The paths and the lock are those of `huggingface_hub`, so both can share a cache.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use sha2::Digest;
use ureq::Body;
use ureq::http::{Method, Response, StatusCode};

use super::client::{Client, LINKED_ETAG, LINKED_SIZE, header};
use super::environment;
use super::retry::{Failure, Retry, with_retries};
use crate::common::error::{Error, IoContext, Result};
use crate::common::progress::{Progress, Unit};
use crate::sys::atomic::{self, PendingFile};
use crate::sys::bytes::Bytes;
use crate::sys::{os, sync};

/// The most that one request asks for. The Hub's storage refuses to send more than 50 GB in one response, but sends a
/// file of any size in ranges.
const MAX_RANGE_BYTES: u64 = 2 << 30;
const RECEIVE_BUFFER_BYTES: usize = 1 << 18;
const HASH_BUFFER_BYTES: usize = 1 << 20;

/// The length of a SHA-256 digest in hex digits. The Hub identifies large files by one.
const SHA256_HEX_LEN: usize = 64;
/// The length of a SHA-1 digest in hex digits. The Hub identifies small files, which Git stores, by one.
const SHA1_HEX_LEN: usize = 40;

/// A file on the Hub whose size and digest are known, and its paths in the cache.
pub(super) struct Download {
    client: Rc<Client>,
    /// The file's URL, relative to the Hub's endpoint.
    url_path: String,
    /// What messages call the file, which is `owner/name/file`.
    pub display_path: PathBuf,
    /// Where the finished file is stored, under its digest.
    blob_path: PathBuf,
    /// Where the snapshot has the file. This is a link to the blob or, on a file system without links, the file itself.
    pub snapshot_path: PathBuf,
    /// The file that programs lock while they write the blob.
    lock_path: PathBuf,
    /// The file's digest, in hex.
    digest: String,
    /// The file's size in bytes.
    pub len: u64,
}

impl Download {
    /// Asks the Hub for the file's digest and size with a HEAD request. `cache` is the repository's folder in the
    /// cache.
    pub fn new(
        client: Rc<Client>,
        url_path: String,
        display_path: PathBuf,
        cache: &Path,
        snapshot_path: PathBuf,
        progress: &dyn Progress,
    ) -> Result<Self> {
        // `None` means that no byte range is asked for.
        let response = with_retries(progress, |_| true, || client.request(Method::HEAD, &url_path, None))
            .map_err(|reason| Error::file(&display_path, reason))?;
        let digest = match digest_in_etag(&response) {
            Some(digest) => digest.to_owned(),
            // A mirror that is a plain web server gives no digest. The URL has the commit in it, so a hash of the URL
            // will do as the blob's name.
            None => hex::encode(&sha2::Sha256::digest(&url_path)[..16]),
        };
        let size_header = header(&response, LINKED_SIZE).or(header(&response, "content-length"));
        let Some(len) = size_header.and_then(|size| size.parse().ok()) else {
            return Err(Error::file(&display_path, "the Hub does not give its size"));
        };
        // This is where huggingface_hub has its lock for the same file.
        let lock_path = cache
            .with_file_name(".locks")
            .join(cache.file_name().unwrap_or_default())
            .join(format!("{digest}.lock"));
        Ok(Self {
            client,
            url_path,
            display_path,
            blob_path: cache.join("blobs").join(&digest),
            snapshot_path,
            lock_path,
            digest,
            len,
        })
    }

    /// Returns the path of the partial file, which holds the bytes that have arrived so far.
    fn partial_path(&self) -> PathBuf {
        self.blob_path.with_extension("incomplete")
    }

    /// Returns where the cache has the whole file, if it does.
    pub fn cached_path(&self) -> Option<&Path> {
        [self.snapshot_path.as_path(), &self.blob_path]
            .into_iter()
            .find(|path| path.exists())
    }

    /// Returns the number of bytes that have yet to be downloaded.
    pub fn remaining_bytes(&self) -> u64 {
        if self.cached_path().is_some() {
            return 0;
        }
        let downloaded = self.partial_path().metadata().map_or(0, |metadata| metadata.len());
        self.len.saturating_sub(downloaded)
    }

    /// Fills `buffer` from the offset `start` in the file, downloading those bytes if the cache lacks them.
    ///
    /// Bytes that continue the partial file are appended to it, so they are not downloaded twice. Others are not kept.
    pub fn read_at(&self, start: u64, buffer: &mut [u8], progress: &dyn Progress) -> Result<()> {
        let _lock = self.lock(progress)?;
        let end = start + buffer.len() as u64;
        let mut file = if let Some(path) = self.cached_path() {
            File::open(path).io_context("open", path)?
        } else if start <= self.len - self.remaining_bytes() {
            self.extend_partial_file(end, progress, |_| Ok(()))?
        } else {
            let mut unfilled = buffer;
            return self.stream_range(start..end, progress, |bytes| {
                unfilled.write_all(bytes).io_context("fetch", &self.display_path)
            });
        };
        file.seek(SeekFrom::Start(start)).io_context("read", &self.blob_path)?;
        file.read_exact(buffer).io_context("read", &self.blob_path)
    }

    /// Downloads whatever is missing of the file, verifies it, and puts it into the snapshot folder.
    pub fn finish(&self, progress: &dyn Progress) -> Result<()> {
        // The lock is held until the link is made. Otherwise this could remove one that another program has just made.
        let _lock = self.lock(progress)?;
        if self.snapshot_path.exists() {
            return Ok(());
        }
        let blob_is_new = !self.blob_path.exists();
        if blob_is_new {
            self.download_blob(progress)?;
        }
        self.link_into_snapshot(blob_is_new)
    }

    /// Waits until no other program is fetching the file. The lock is held until the result is dropped.
    fn lock(&self, progress: &dyn Progress) -> Result<File> {
        create_parent_folder(&self.lock_path)?;
        create_parent_folder(&self.blob_path)?;
        // Windows locks a file only through a handle that may read or write it. One that may only append will not do.
        let lock_file = open_or_create(&self.lock_path)?;
        // Any other error means that the file system has no locks. Programs then write the same bytes to the same
        // places.
        if let Err(fs::TryLockError::WouldBlock) = lock_file.try_lock() {
            progress.note(&format!(
                "waiting for another program that is fetching {}",
                self.display_path.display()
            ));
            lock_file.lock().io_context("lock", &self.lock_path)?;
        }
        Ok(lock_file)
    }

    /// Completes the partial file, verifies it, and renames it to the blob's path. A corrupt file is deleted.
    fn download_blob(&self, progress: &dyn Progress) -> Result<()> {
        let partial_path = self.partial_path();
        progress.begin(
            &format!("Fetching {}", self.display_path.display()),
            self.remaining_bytes(),
            Unit::Bytes,
        );
        let result = self.extend_partial_file(self.len, progress, |received| progress.step(received));
        progress.end();
        let mut file = result?;
        if !self.matches_digest(&mut file).io_context("read", &partial_path)? {
            fs::remove_file(&partial_path).io_context("remove", &partial_path)?;
            let digest_name = if self.digest.len() == SHA256_HEX_LEN {
                "SHA-256"
            } else {
                "digest"
            };
            return Err(Error::file(
                &self.display_path,
                format!("the download does not match its {digest_name}, and was discarded; try again"),
            ));
        }
        sync::to_disk(&file).io_context("write", &self.blob_path)?;
        fs::rename(&partial_path, &self.blob_path).io_context("write", &self.blob_path)
    }

    /// Checks the size and digest of `file`. If the digest is of no known kind, only the size is checked.
    fn matches_digest(&self, file: &mut File) -> io::Result<bool> {
        if file.metadata()?.len() != self.len {
            return Ok(false);
        }
        let is_expected = |digest: String| digest.eq_ignore_ascii_case(&self.digest);
        match self.digest.len() {
            SHA256_HEX_LEN => Ok(is_expected(hash_file::<sha2::Sha256>("", file)?)),
            SHA1_HEX_LEN => {
                // Git hashes a header before the contents. A SHA-1 of the contents alone is accepted too.
                let git_header = format!("blob {}\0", self.len);
                Ok(is_expected(hash_file::<sha1::Sha1>(&git_header, file)?)
                    || is_expected(hash_file::<sha1::Sha1>("", file)?))
            }
            _ => Ok(true),
        }
    }

    /// Makes the blob appear at the snapshot's path: as a link if possible, and otherwise as the file itself.
    fn link_into_snapshot(&self, blob_is_new: bool) -> Result<()> {
        create_parent_folder(&self.snapshot_path)?;
        // A dangling link may be in the way. Usually there is nothing to remove, so an error is ignored.
        let _ = fs::remove_file(&self.snapshot_path);
        if !environment::symlinks_disabled() && os::link(&self.relative_blob_path(), &self.snapshot_path).is_ok() {
            return Ok(());
        }
        // A program that does not take the lock may have put the file there first.
        if self.snapshot_path.exists() {
            return Ok(());
        }
        // Without links, huggingface_hub moves a new blob, and copies an older one, which other snapshots may link to.
        if blob_is_new {
            return fs::rename(&self.blob_path, &self.snapshot_path).io_context("write", &self.snapshot_path);
        }
        atomic::check_free_space(&self.snapshot_path, self.len)?;
        PendingFile::write_whole(&self.snapshot_path, &Bytes::map(&self.blob_path)?)
    }

    /// Returns the blob's path relative to the folder of the link. A relative link still holds when the cache is moved.
    fn relative_blob_path(&self) -> PathBuf {
        let mut path = PathBuf::new();
        for folder in self.snapshot_path.ancestors().skip(1) {
            if let Ok(rest) = self.blob_path.strip_prefix(folder) {
                return path.join(rest);
            }
            path.push("..");
        }
        self.blob_path.clone()
    }

    /// Opens the partial file, and downloads into it until it has at least `len` bytes. `on_received` is called with
    /// the size of each piece that arrives, and may cancel the download.
    fn extend_partial_file(
        &self,
        len: u64,
        progress: &dyn Progress,
        on_received: impl Fn(u64) -> Result<()>,
    ) -> Result<File> {
        let path = self.partial_path();
        let mut file = open_or_create(&path)?;
        let downloaded = file.seek(SeekFrom::End(0)).io_context("open", &path)?;
        if downloaded < len {
            self.stream_range(downloaded..len, progress, |bytes| {
                on_received(bytes.len() as u64)?;
                file.write_all(bytes).io_context("write", &path)
            })?;
        }
        Ok(file)
    }

    /// Passes the bytes in `range` to `sink` as they arrive. Each byte is passed once, however many requests it takes.
    fn stream_range(
        &self,
        mut range: Range<u64>,
        progress: &dyn Progress,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        while !range.is_empty() {
            let result = with_retries(progress, |_| true, || self.request_range(&mut range, &mut sink));
            if let Err(reason) = result {
                if progress.is_cancelled() {
                    return Err(Error::Cancelled);
                }
                return Err(Error::file(&self.display_path, reason));
            }
        }
        Ok(())
    }

    /// Makes one request for the start of `wanted`, and advances `wanted.start` past the bytes that it passes to
    /// `sink`.
    ///
    /// Each request goes to the Hub first, and so gets a freshly signed URL.
    fn request_range(&self, wanted: &mut Range<u64>, sink: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<(), Failure> {
        let start = wanted.start;
        let range = range_header(wanted, self.len);
        let response = self.client.request(Method::GET, &self.url_path, range.as_deref())?;
        let sent = if response.status() == StatusCode::PARTIAL_CONTENT {
            let stated = header(&response, "content-range").and_then(parse_content_range);
            stated.unwrap_or(start..wanted.end)
        } else {
            // A server that does not support ranges sends the whole file.
            0..self.len
        };
        if !sent.contains(&start) {
            return Err(Failure::new(
                Retry::Never,
                "the Hub sends another part of the file than was asked for",
            ));
        }

        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; RECEIVE_BUFFER_BYTES];
        // This is the offset in the file of the next byte of the body.
        let mut position = sent.start;
        while position < sent.end.min(wanted.end) {
            let made_progress = wanted.start > start;
            let received = match body.read(&mut buffer) {
                Ok(0) => return Err(broken_transfer(io::ErrorKind::UnexpectedEof.into(), made_progress)),
                Ok(received) => received,
                Err(error) => return Err(broken_transfer(error, made_progress)),
            };
            // The body may begin before the wanted range and end after it.
            let index_in_buffer = |offset: u64| offset.saturating_sub(position).min(received as u64) as usize;
            let wanted_bytes = &buffer[index_in_buffer(wanted.start)..index_in_buffer(wanted.end)];
            sink(wanted_bytes)?;
            wanted.start += wanted_bytes.len() as u64;
            position += received as u64;
        }
        if position == sent.end {
            // Reading the end of the body lets the connection be reused. All data has arrived, so an error is ignored.
            let _ = body.read(&mut buffer);
        }
        Ok(())
    }
}

/// Classifies an error in reading a response's body. Such a request is always worth trying again.
fn broken_transfer(error: io::Error, made_progress: bool) -> Failure {
    let mut failure = Failure::from(ureq::Error::from(error));
    failure.retry = if made_progress {
        Retry::MadeProgress
    } else {
        Retry::Transient(None)
    };
    failure
}

/// Returns the file's digest from the ETag in the answer to a HEAD request, if that ETag is a digest.
fn digest_in_etag(response: &Response<Body>) -> Option<&str> {
    let etag = header(response, LINKED_ETAG).or(header(response, "etag"))?;
    let digest = etag.trim_start_matches("W/").trim_matches('"');
    if is_hex_hash(digest) { Some(digest) } else { None }
}

/// Whether `text` could be a hash in hex. One that the server sends must be, since it becomes part of a path.
pub(super) fn is_hex_hash(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Hashes `prefix` followed by the whole of `file`, and returns the digest in hex.
fn hash_file<D: Digest>(prefix: &str, file: &mut File) -> io::Result<String> {
    let mut hasher = D::new_with_prefix(prefix);
    let mut buffer = vec![0; HASH_BUFFER_BYTES];
    file.rewind()?;
    loop {
        let len = file.read(&mut buffer)?;
        if len == 0 {
            return Ok(hex::encode(hasher.finalize()));
        }
        hasher.update(&buffer[..len]);
    }
}

pub(super) fn create_parent_folder(path: &Path) -> Result<()> {
    match path.parent() {
        Some(folder) => fs::create_dir_all(folder).io_context("create the folder", folder),
        None => Ok(()),
    }
}

/// Opens a file for reading and writing, and keeps any contents that it has.
fn open_or_create(path: &Path) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    options.open(path).io_context("create", path)
}

/// Returns the `Range` header that asks for as much of `wanted` as one request may, in a file of `file_len` bytes. A
/// request for the whole file needs no header.
fn range_header(wanted: &Range<u64>, file_len: u64) -> Option<String> {
    let end = wanted.end.min(wanted.start.saturating_add(MAX_RANGE_BYTES));
    if wanted.start == 0 && end == file_len {
        return None;
    }
    Some(format!("bytes={}-{}", wanted.start, end - 1))
}

/// Parses a `Content-Range` header, such as `bytes 0-99/1000`, whose last offset is inclusive.
fn parse_content_range(value: &str) -> Option<Range<u64>> {
    let (range, _file_len) = value.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let first: u64 = first.parse().ok()?;
    let last: u64 = last.parse().ok()?;
    Some(first..last.checked_add(1)?)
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
                let sent = parse_content_range(&format!("{}/{len}", asked.replace('=', " "))).unwrap();
                assert!(sent.start == wanted.start && sent.end <= len && sent.end - sent.start < LIMIT);
                wanted.start = sent.end;
            }
        }
        assert_eq!(range_header(&(0..1000), 1000), None);
    }
}
