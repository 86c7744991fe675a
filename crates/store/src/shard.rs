//! One shard's file: a header, a checksum for each block, and the bytes. The bytes start on a page
//! boundary if they fill a block.

use allrail_proto::StoredShard;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};
use twox_hash::XxHash3_64;

/// Little-endian words: the magic, the version, the nonce, the length that was written, and the mark.
type Header = [[u8; 8]; 5];
const MAGIC: [u8; 8] = *b"allrail\0";
/// Version 1 has no rank in its mark.
const VERSION: u64 = 2;
const HEADER: u64 = size_of::<Header>() as u64;
/// Small enough that a block is still in the CPU's cache when it is hashed.
const BLOCK: u64 = 256 << 10;
const PAGE: u64 = 4096;
/// Far beyond any disk, and far from overflowing.
pub const MAX_LENGTH: u64 = 1 << 56;

/// Where things are in the file of a shard that was written with this length.
#[derive(Clone, Copy)]
pub struct Layout(pub u64);

impl Layout {
    fn start(self) -> u64 {
        let table = HEADER + 8 * self.0.div_ceil(BLOCK);
        if self.0 < BLOCK { table } else { table.next_multiple_of(PAGE) }
    }

    /// A truncated shard keeps the whole of its last block, so no checksum ever changes.
    pub fn file_length(self, length: u64) -> u64 {
        self.start() + length.next_multiple_of(BLOCK).min(self.0)
    }

    pub fn footprint(self, length: u64) -> u64 {
        self.file_length(length).next_multiple_of(PAGE)
    }

    /// Reads the header's layout. Fails unless `file` is this shard of `rank`, and long enough.
    pub fn of(file: &File, shard: &StoredShard, rank: u32) -> io::Result<Self> {
        let header = read_header(file)?;
        let [_, version, nonce, written, _] = header.map(u64::from_le_bytes);
        if header[0] == MAGIC && !(1..=VERSION).contains(&version) {
            Err(damage(format!(
                "it has version {version}, but this allrail reads versions 1 to {VERSION}"
            )))
        } else if header[0] != MAGIC
            || nonce != shard.nonce
            || !(shard.length..=MAX_LENGTH).contains(&written)
        {
            Err(damage("its header is wrong"))
        } else if let Some(owner) = owner_in(&header).filter(|&owner| owner != rank) {
            Err(damage(format!("it is a shard of rank {owner}")))
        } else if file.metadata()?.len() < Self(written).file_length(shard.length) {
            Err(cut_short(io::ErrorKind::UnexpectedEof.into()))
        } else {
            Ok(Self(written))
        }
    }
}

fn read_header(file: &File) -> io::Result<Header> {
    let mut header = Header::default();
    file.read_exact_at(header.as_flattened_mut(), 0).map_err(cut_short)?;
    Ok(header)
}

/// The header's last word. Its high half is the rank. Its low half is 1 once the record is known to
/// have entered the index.
fn mark(rank: u32, is_confirmed: bool) -> [u8; 8] {
    (u64::from(rank) << 32 | u64::from(is_confirmed)).to_le_bytes()
}

fn owner_in(header: &Header) -> Option<u32> {
    let [_, version, _, _, mark] = header.map(u64::from_le_bytes);
    (header[0] == MAGIC && version == VERSION).then_some((mark >> 32) as u32)
}

/// The rank whose shard is in `file`, if the header says so.
pub fn owner(file: &File) -> Option<u32> {
    owner_in(&read_header(file).ok()?)
}

/// Whether the header says that the shard entered the index, and so is not from an unfinished put.
pub fn is_confirmed(file: &File) -> bool {
    let mut mark = [0];
    file.read_exact_at(&mut mark, HEADER - 8).is_ok() && mark == [1]
}

/// Marks the shard as confirmed and upgrades the header to the current version, in one write to one
/// sector. It needs no sync, since the next opening repeats it.
pub fn confirm(file: &File, rank: u32) -> io::Result<()> {
    let mut header = read_header(file)?;
    header[1] = VERSION.to_le_bytes();
    header[4] = mark(rank, true);
    file.write_all_at(header.as_flattened(), 0)
}

fn damage(how: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, how.into())
}

fn cut_short(cause: io::Error) -> io::Error {
    if cause.kind() == io::ErrorKind::UnexpectedEof { damage("it is cut short") } else { cause }
}

fn checksum(nonce: u64, block: u64, bytes: &[u8]) -> [u8; 8] {
    XxHash3_64::oneshot_with_seed(nonce.wrapping_add(block), bytes).to_le_bytes()
}

/// Writes a shard's file. It accepts exactly the announced number of bytes.
pub struct Writer {
    file: File,
    shard: StoredShard,
    /// How many bytes are in the file, and the start of a block that is being written in parts.
    done: u64,
    partial: Vec<u8>,
    /// The first failure, which the program may have overlooked.
    failure: Option<io::Error>,
}

impl Writer {
    pub fn new(file: File, shard: StoredShard) -> Self {
        Self { file, shard, done: 0, partial: Vec::new(), failure: None }
    }

    /// Returns once the file would survive a loss of power.
    pub fn finish(self, rank: u32) -> io::Result<()> {
        let given = self.done + self.partial.len() as u64;
        let length = self.shard.length;
        self.failure.map_or(Ok(()), Err)?;
        if given < length {
            return Err(io::Error::other(format!(
                "it has {given} bytes of the {length} announced"
            )));
        }
        let [version, nonce, length] = [VERSION, self.shard.nonce, length].map(u64::to_le_bytes);
        self.file
            .write_all_at([MAGIC, version, nonce, length, mark(rank, false)].as_flattened(), 0)?;
        self.file.sync_data()
    }

    fn take(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.shard.length;
        let block = self.done / BLOCK;
        let size = (length - self.done).min(BLOCK) as usize;
        let bytes = match &bytes[..bytes.len().min(size - self.partial.len())] {
            [] if !bytes.is_empty() => {
                return Err(io::Error::other(format!(
                    "it has more than the {length} bytes announced"
                )));
            }
            [] => return Ok(0),
            some => some,
        };
        if bytes.len() < size {
            self.partial.extend_from_slice(bytes);
        }
        let whole = if bytes.len() < size { &self.partial } else { bytes };
        if whole.len() == size {
            self.file
                .write_all_at(&checksum(self.shard.nonce, block, whole), HEADER + 8 * block)?;
            self.file.write_all_at(whole, Layout(length).start() + self.done)?;
            self.done += size as u64;
            self.partial.clear();
        }
        Ok(bytes.len())
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.take(bytes).inspect_err(|cause| {
            self.failure.get_or_insert_with(|| io::Error::new(cause.kind(), cause.to_string()));
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// This rank's part of a record. Reading returns only bytes whose checksum has been verified.
pub struct Shard {
    file: File,
    layout: Layout,
    shard: StoredShard,
    position: u64,
    /// The block that contains `position`, if that block is being read in parts.
    block: Vec<u8>,
    /// The first failure, which the program may have overlooked.
    pub(crate) failure: Arc<OnceLock<String>>,
}

impl Shard {
    pub(crate) fn open(file: File, shard: StoredShard, rank: u32) -> io::Result<Self> {
        let layout = Layout::of(&file, &shard, rank)?;
        Ok(Self { file, layout, shard, position: 0, block: Vec::new(), failure: Arc::default() })
    }

    /// The shard's total length in bytes.
    pub fn length(&self) -> u64 {
        self.shard.length
    }

    fn load(&self, buffer: &mut [u8]) -> io::Result<()> {
        let block = self.position / BLOCK;
        let mut stored = [0; 8];
        let mut load = || {
            self.file.read_exact_at(&mut stored, HEADER + 8 * block).map_err(cut_short)?;
            self.file
                .read_exact_at(buffer, self.layout.start() + block * BLOCK)
                .map_err(cut_short)?;
            let wrong = || damage(format!("the checksum at byte {} is wrong", block * BLOCK));
            (checksum(self.shard.nonce, block, buffer) == stored).then_some(()).ok_or_else(wrong)
        };
        load().inspect_err(|cause| {
            buffer.fill(0);
            self.failure.get_or_init(|| cause.to_string());
        })
    }
}

impl Read for Shard {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let offset = self.position % BLOCK;
        let size = (self.layout.0 - (self.position - offset)).min(BLOCK) as usize;
        let count = (self.shard.length - self.position).min(BLOCK - offset).min(buffer.len() as u64)
            as usize;
        match (offset, count) {
            (_, 0) => {}
            (0, count) if count == size => self.load(&mut buffer[..size])?,
            _ => {
                if offset == 0 {
                    let mut block = std::mem::take(&mut self.block);
                    block.resize(size, 0);
                    self.load(&mut block)?;
                    self.block = block;
                }
                buffer[..count].copy_from_slice(&self.block[offset as usize..][..count]);
            }
        }
        self.position += count as u64;
        Ok(count)
    }
}

impl std::fmt::Debug for Shard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a shard of {} bytes", self.length())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn near_a_boundary() -> impl Strategy<Value = u64> {
        (0..3u64, 0..3u64).prop_map(|(blocks, odd)| (blocks * BLOCK + odd).saturating_sub(1))
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]

        #[test]
        fn a_shard_reads_back_in_any_pieces_and_a_changed_bit_is_never_passed_on(
            lengths in [near_a_boundary(), near_a_boundary()],
            piece in prop::sample::select(&[1000, BLOCK as usize, 1 << 20][..]),
            place in prop_oneof![0..64u64, 0..3 * BLOCK],
        ) {
            let written = lengths[0].max(lengths[1]);
            let length = lengths[0].min(lengths[1]);
            let bytes: Vec<_> = (0..written).map(|index| (index % 251) as u8).collect();
            let file = tempfile::tempfile()?;
            let shard = StoredShard { id: 1, nonce: 7, length: written };
            let mut writer = Writer::new(file.try_clone()?, shard);
            bytes.chunks(piece).try_for_each(|piece| writer.write_all(piece))?;
            writer.finish(3)?;
            file.set_len(Layout(written).file_length(length))?;

            let read = |all: &mut Vec<u8>| {
                let mut shard = Shard::open(file.try_clone()?, StoredShard { length, ..shard }, 3)?;
                let mut buffer = vec![0; piece];
                while let count @ 1.. = shard.read(&mut buffer)? {
                    all.extend(&buffer[..count]);
                }
                io::Result::Ok(())
            };
            let mut all = Vec::new();
            read(&mut all)?;
            prop_assert!(all == bytes[..length as usize]);

            let mut byte = [0];
            let place = place % file.metadata()?.len();
            let mut all = Vec::new();
            file.read_exact_at(&mut byte, place)?;
            file.write_all_at(&[byte[0] ^ 1], place)?;
            let outcome = read(&mut all);
            prop_assert!(bytes.starts_with(&all) && (outcome.is_err() || all.len() as u64 == length));
        }
    }
}
