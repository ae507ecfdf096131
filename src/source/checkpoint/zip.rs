//! Finds where the files inside a ZIP archive lie, for reading what `torch.save` writes.
//!
//! PyTorch stores them without compression, so a tensor can be used in place in the mapped archive, and only offsets
//! are needed here. The format is that of PKWARE's APPNOTE.TXT, with the ZIP64 extensions for archives of over 4 GiB:
//!
//! ```text
//! local header, data         for each file
//! central directory          a header for each file, with its name, its size and the offset of its local header
//! ZIP64 end record           if the archive uses ZIP64
//! end record                 where the central directory is
//! ```

use std::collections::HashMap;
use std::ops::Range;

use crate::gguf::cursor::Cursor;

/// The signature of a local header, which is also how an archive starts.
pub(in crate::source) const LOCAL_HEADER_SIGNATURE: &[u8] = b"PK\x03\x04";
const CENTRAL_HEADER_SIGNATURE: &[u8] = b"PK\x01\x02";
const END_RECORD_SIGNATURE: &[u8] = b"PK\x05\x06";
const ZIP64_END_RECORD_SIGNATURE: &[u8] = b"PK\x06\x06";

/// How much of the end of an archive is searched for its end records. They fit in this even with a short comment.
pub(in crate::source) const TAIL_BYTES: usize = 1024;
/// Where the end record has the size of the central directory, followed by its offset. Both are `u32`.
const END_RECORD_DIRECTORY_FIELDS: u64 = 12;
/// Where the ZIP64 end record has the size of the central directory, followed by its offset. Both are `u64`.
const ZIP64_END_RECORD_DIRECTORY_FIELDS: u64 = 40;

/// The size of the fixed part of a local header. The file's name and its extra fields follow, and then its data.
pub(in crate::source) const LOCAL_HEADER_BYTES: usize = 30;
/// Where a local header has the length of the name, followed by that of the extra fields. Both are `u16`.
const LOCAL_HEADER_LENGTH_FIELDS: u64 = 26;

/// The size of the fixed part of a header in the central directory. A name, extra fields and a comment follow.
const CENTRAL_HEADER_BYTES: u64 = 46;
/// The compression method that means no compression.
const METHOD_STORED: u16 = 0;
/// The id of the extra field that holds a file's sizes and offset as `u64`.
const ZIP64_EXTRA_FIELD_ID: u16 = 1;
/// In a 32-bit size or offset, this value says that the real one is in the ZIP64 extra field.
const ZIP64_PLACEHOLDER: u64 = u32::MAX as u64;

/// One file in an archive, as the central directory describes it.
#[derive(Clone, Copy)]
pub(in crate::source) struct Entry {
    /// Where the file's local header starts in the archive.
    pub local_header_offset: u64,
    /// The size of the file's data.
    size: u64,
}

impl Entry {
    /// Returns where the file's data lies in `archive`. This reads the fixed part of the file's local header.
    pub fn data_range(self, archive: &[u8]) -> Result<Range<usize>, String> {
        let mut cursor = Cursor::at(archive, self.local_header_offset)?;
        cursor.take(LOCAL_HEADER_LENGTH_FIELDS)?;
        let name_len = u64::from(cursor.u16()?);
        let extra_fields_len = u64::from(cursor.u16()?);
        let data_offset = self.local_header_offset + LOCAL_HEADER_BYTES as u64 + name_len + extra_fields_len;
        checked_range(archive, data_offset, self.size)
    }
}

/// Returns where the central directory lies in `archive`. This reads only the last [`TAIL_BYTES`].
pub(in crate::source) fn find_central_directory(archive: &[u8]) -> Result<Range<usize>, String> {
    let Some(end_record) = find_in_tail(archive, END_RECORD_SIGNATURE) else {
        return Err("the archive is cut short; download it again".into());
    };
    if let Some(zip64_end_record) = find_in_tail(archive, ZIP64_END_RECORD_SIGNATURE) {
        let mut cursor = Cursor::at(archive, zip64_end_record + ZIP64_END_RECORD_DIRECTORY_FIELDS)?;
        let size = cursor.u64()?;
        let offset = cursor.u64()?;
        checked_range(archive, offset, size)
    } else {
        let mut cursor = Cursor::at(archive, end_record + END_RECORD_DIRECTORY_FIELDS)?;
        let size = cursor.u32()?;
        let offset = cursor.u32()?;
        checked_range(archive, offset.into(), size.into())
    }
}

/// Lists the files in `archive` by name. `torch.save` puts them all in one folder, which is left out of the names.
pub(in crate::source) fn read_entries(archive: &[u8]) -> Result<HashMap<&[u8], Entry>, String> {
    let mut directory = Cursor::new(&archive[find_central_directory(archive)?]);
    let mut entries = HashMap::new();
    while directory.remaining() > 0 {
        let mut header = CentralHeader::read(&mut directory)?;
        let path = directory.take(header.name_len.into())?;
        let extra_fields = directory.take(header.extra_fields_len.into())?;
        let _comment = directory.take(header.comment_len.into())?;
        header.apply_zip64_field(extra_fields)?;

        let name = match path.iter().position(|&byte| byte == b'/') {
            Some(slash) => &path[slash + 1..],
            None => path,
        };
        let entry = Entry {
            local_header_offset: header.local_header_offset,
            size: header.uncompressed_size,
        };
        entries.insert(name, entry);
    }
    Ok(entries)
}

/// The fields that we need of the fixed part of a header in the central directory.
struct CentralHeader {
    compressed_size: u64,
    uncompressed_size: u64,
    name_len: u16,
    extra_fields_len: u16,
    comment_len: u16,
    local_header_offset: u64,
}

impl CentralHeader {
    /// Reads the fixed part of the next header in `directory`. It fails if the file is compressed.
    fn read(directory: &mut Cursor) -> Result<Self, String> {
        let mut fields = Cursor::new(directory.take(CENTRAL_HEADER_BYTES)?);
        if fields.take(4)? != CENTRAL_HEADER_SIGNATURE {
            return Err("the archive's directory is damaged".into());
        }
        let _versions_and_flags = fields.take(6)?;
        let compression_method = fields.u16()?;
        if compression_method != METHOD_STORED {
            return Err("the archive has been compressed; save the weights again with torch.save".into());
        }
        let _time_date_and_crc = fields.take(8)?;
        let compressed_size = fields.u32()?.into();
        let uncompressed_size = fields.u32()?.into();
        let name_len = fields.u16()?;
        let extra_fields_len = fields.u16()?;
        let comment_len = fields.u16()?;
        let _disk_and_attributes = fields.take(8)?;
        let local_header_offset = fields.u32()?.into();
        Ok(Self {
            compressed_size,
            uncompressed_size,
            name_len,
            extra_fields_len,
            comment_len,
            local_header_offset,
        })
    }

    /// Replaces each size or offset that did not fit in 32 bits by its value in the ZIP64 field among `extra_fields`.
    fn apply_zip64_field(&mut self, extra_fields: &[u8]) -> Result<(), String> {
        let mut extra_fields = Cursor::new(extra_fields);
        while extra_fields.remaining() > 0 {
            let id = extra_fields.u16()?;
            let len = extra_fields.u16()?;
            let mut field = Cursor::new(extra_fields.take(len.into())?);
            if id != ZIP64_EXTRA_FIELD_ID {
                continue;
            }
            // The field holds only the values that have a placeholder, in this order.
            for value in [
                &mut self.uncompressed_size,
                &mut self.compressed_size,
                &mut self.local_header_offset,
            ] {
                if *value == ZIP64_PLACEHOLDER {
                    *value = field.u64()?;
                }
            }
        }
        Ok(())
    }
}

/// Returns the offset of the last occurrence of `signature` within the last [`TAIL_BYTES`] of `archive`.
fn find_in_tail(archive: &[u8], signature: &[u8]) -> Option<u64> {
    let tail_start = archive.len().saturating_sub(TAIL_BYTES);
    let offset_in_tail = archive[tail_start..]
        .windows(signature.len())
        .rposition(|window| window == signature)?;
    Some((tail_start + offset_in_tail) as u64)
}

/// Returns the range of `size` bytes from `offset`, or an error if it does not lie within `archive`.
fn checked_range(archive: &[u8], offset: u64, size: u64) -> Result<Range<usize>, String> {
    Cursor::at(archive, offset)?.take(size)?;
    Ok(offset as usize..(offset + size) as usize)
}
