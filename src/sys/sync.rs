//! Waits until a file's bytes are on the disk, as far as its file system can promise that.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

/// Whether the file system lacks the call, as opposed to having failed to write.
fn is_unsupported(error: &io::Error) -> bool {
    #[cfg(unix)]
    if [libc::ENOTSUP, libc::EOPNOTSUPP, libc::ENOTTY].contains(&error.raw_os_error().unwrap_or(0)) {
        return true;
    }
    matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput)
}

/// Makes the first of `calls` that the file system has. A real failure is never tried again, because the system reports
/// a lost write only once, and the next call would succeed.
fn first_supported(calls: &[&dyn Fn() -> io::Result<()>]) -> io::Result<()> {
    for call in calls {
        match call() {
            Err(error) if is_unsupported(&error) => continue,
            result => return result,
        }
    }
    // This file system offers no way to wait, which is no reason to throw away a finished file.
    Ok(())
}

/// Syncs `file`. On macOS, the standard library asks for `F_FULLFSYNC`, which SMB and some other file systems lack.
/// Like SQLite, this then falls back on `fsync`.
pub(crate) fn to_disk(file: &File) -> io::Result<()> {
    first_supported(&[
        &|| file.sync_all(),
        #[cfg(unix)]
        &|| Ok(rustix::fs::fsync(file)?),
    ])
}

/// Syncs the names in `folder`, where the system lets a folder be opened and synced.
pub(crate) fn names_to_disk(folder: &Path) {
    let _not_everywhere = File::open(folder).and_then(|folder| to_disk(&folder));
}

#[cfg(all(test, unix))]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Injects these error numbers into the full sync and the plain one. Returns the error, and whether the plain one ran.
    fn inject(full: i32, plain: Option<i32>) -> (Option<i32>, bool) {
        let fell_back = Cell::new(false);
        let result = first_supported(&[&|| Err(io::Error::from_raw_os_error(full)), &|| {
            fell_back.set(true);
            plain.map_or(Ok(()), |number| Err(io::Error::from_raw_os_error(number)))
        }]);
        (result.err().and_then(|error| error.raw_os_error()), fell_back.get())
    }

    #[test]
    fn a_missing_full_sync_falls_back_and_a_failed_write_does_not() {
        for missing in [libc::ENOTSUP, libc::ENOTTY, libc::EINVAL, libc::ENOSYS] {
            assert_eq!(inject(missing, None), (None, true));
            assert_eq!(inject(missing, Some(missing)), (None, true));
            assert_eq!(inject(missing, Some(libc::EIO)), (Some(libc::EIO), true));
        }
        for failure in [libc::EIO, libc::ENOSPC] {
            assert_eq!(inject(failure, None), (Some(failure), false));
        }
    }
}
