//! Flushes files and folders to the disk (`fsync`), as far as their file system supports that. Outputs are synced
//! before they are renamed into place, so that a power failure cannot leave a partial file under the final name.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

/// Returns whether `error` means that the file system lacks a sync call, as opposed to having failed to write.
fn is_unsupported(error: &io::Error) -> bool {
    #[cfg(unix)]
    if [libc::ENOTSUP, libc::EOPNOTSUPP, libc::ENOTTY].contains(&error.raw_os_error().unwrap_or(0)) {
        return true;
    }
    matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput)
}

/// Tries `calls` in order, and returns the result of the first that the file system supports. A real failure is never
/// retried, because the system reports a lost write only once, and the next call would wrongly succeed.
fn first_supported(calls: &[&dyn Fn() -> io::Result<()>]) -> io::Result<()> {
    for call in calls {
        match call() {
            Err(error) if is_unsupported(&error) => continue,
            result => return result,
        }
    }
    // This file system offers no way to sync, which is no reason to throw away a finished file.
    Ok(())
}

/// Waits until the contents of `file` are on the disk.
///
/// On macOS, the standard library asks for `F_FULLFSYNC`, which SMB and some other file systems lack. Like SQLite, this
/// then falls back on a plain `fsync`.
pub(crate) fn to_disk(file: &File) -> io::Result<()> {
    first_supported(&[
        &|| file.sync_all(),
        #[cfg(unix)]
        &|| Ok(rustix::fs::fsync(file)?),
    ])
}

/// Syncs the directory entries of `folder`, so that files that were created or renamed in it survive a power failure.
/// Errors are ignored, because not every system lets a folder be opened and synced.
pub(crate) fn directory_to_disk(folder: &Path) {
    if let Ok(folder) = File::open(folder) {
        let _ = to_disk(&folder);
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Simulates a full sync that fails with the errno `full`, and a plain sync that fails with `plain`, if that is
    /// given. Returns the errno of the result, and whether the plain sync was tried.
    fn inject(full: i32, plain: Option<i32>) -> (Option<i32>, bool) {
        let fell_back = Cell::new(false);
        let full_sync = || Err(io::Error::from_raw_os_error(full));
        let plain_sync = || {
            fell_back.set(true);
            match plain {
                Some(errno) => Err(io::Error::from_raw_os_error(errno)),
                None => Ok(()),
            }
        };
        let result = first_supported(&[&full_sync, &plain_sync]);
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
