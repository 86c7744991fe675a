//! The format of a checkpoint: a safetensors file with a version, a step and a hash as metadata.

use allrail_types::{DType, Error, ErrorKind, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use sha2::{Digest, Sha256};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const VERSION: &str = "1";
const VERSION_KEY: &str = "allrail.version";
const STEP_KEY: &str = "allrail.step";
/// The SHA-256 of all that follows the header, in hexadecimal.
const HASH_KEY: &str = "allrail.sha256";
/// The limit and the reserved name of safetensors itself.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const RESERVED_NAME: &str = "__metadata__";

/// A copy of the job's state.
#[derive(Default)]
pub struct Snapshot {
    buffers: BTreeMap<String, Buffer>,
    /// Whether the memory ran out. That fails this checkpoint, and not the job.
    is_incomplete: bool,
}

struct Buffer {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Snapshot {
    /// Copies a buffer, whose `bytes` are elements of `dtype` in this `shape`.
    pub fn add(&mut self, name: &str, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<()> {
        if name == RESERVED_NAME || self.buffers.contains_key(name) {
            return Err(Error::invalid(format!(
                "each buffer of a checkpoint needs a name of its own, but {name:?} is taken"
            )));
        }
        let dtype = stored_type(dtype);
        let count = bytes.len() / (dtype.bitsize() / 8);
        let shape = if shape.iter().product::<usize>() == count { shape } else { &[count] };
        let mut copy = Vec::new();
        if self.is_incomplete || copy.try_reserve_exact(bytes.len()).is_err() {
            *self = Self { is_incomplete: true, ..Self::default() };
            return Ok(());
        }
        copy.extend_from_slice(bytes);
        self.buffers.insert(name.into(), Buffer { dtype, shape: shape.into(), bytes: copy });
        Ok(())
    }

    pub(crate) fn write(self, step: u64, file: &mut File) -> io::Result<()> {
        if self.is_incomplete {
            return Err(io::Error::other("there is no memory for a copy of the state"));
        }
        let mut buffers = Vec::from_iter(self.buffers);
        // With the widest types first, every buffer is aligned for a reader that maps the file.
        buffers.sort_by_key(|(_, buffer)| Reverse(buffer.dtype.bitsize()));
        let mut hash = Sha256::new();
        let mut index = Vec::new();
        let mut end = 0;
        for (name, Buffer { dtype, shape, bytes }) in &buffers {
            hash.update(bytes);
            let data_offsets = (end, end + bytes.len());
            end = data_offsets.1;
            let info = TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets };
            index.push((name.clone(), info));
        }
        let facts =
            [(VERSION_KEY, VERSION.into()), (STEP_KEY, step.to_string()), (HASH_KEY, hex(hash))];
        let facts = facts.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        let header = Metadata::new(Some(facts), index).map_err(io::Error::other)?;
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        buffers.into_iter().try_for_each(|(_, buffer)| file.write_all(&buffer.bytes))
    }
}

/// A checkpoint whose hash has been checked.
pub struct Checkpoint {
    /// How many steps had been committed when it was saved.
    pub step: u64,
    /// Its file.
    pub path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
    unread: BTreeSet<String>,
}

impl Checkpoint {
    /// A file that is damaged gives [`io::ErrorKind::InvalidData`].
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let damaged = |how: &str| io::Error::new(io::ErrorKind::InvalidData, how);
        let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
        let mut take = |count: u64| {
            let mut bytes = Vec::new();
            reader.by_ref().take(count.min(MAX_HEADER_BYTES)).read_to_end(&mut bytes).map(|_| bytes)
        };
        let length = take(8)?.try_into().map_err(|_| damaged("it has no header"))?;
        let length = u64::from_le_bytes(length);
        let header: Metadata = serde_json::from_slice(&take(length)?)
            .map_err(|cause| damaged(&format!("its header cannot be read: {cause}")))?;
        let fact = |key| {
            let value = header.metadata().as_ref().and_then(|facts| facts.get(key));
            value.ok_or_else(|| damaged(&format!("its metadata has no {key}")))
        };
        let version = fact(VERSION_KEY)?;
        if version != VERSION {
            return Err(io::Error::other(format!(
                "it has version {version}, but this allrail reads version {VERSION}"
            )));
        }
        let step = fact(STEP_KEY)?.parse().map_err(|_| damaged("its step is not a number"))?;
        let mut hash = Sha256::new();
        let mut size = 0;
        while let bytes @ [_, ..] = reader.fill_buf()? {
            let count = bytes.len();
            hash.update(bytes);
            size += count;
            reader.consume(count);
        }
        if size != header.data_len() || hex(hash) != *fact(HASH_KEY)? {
            return Err(damaged("its data does not match its hash"));
        }
        Ok(Self {
            step,
            path: path.into(),
            file: reader.into_inner(),
            unread: header.offset_keys().into_iter().collect(),
            header,
            data_start: length.saturating_add(8),
        })
    }

    /// The size in bytes of the buffer called `name`.
    pub fn size_of(&self, name: &str) -> Result<usize> {
        self.info(name).map(|info| info.data_offsets.1 - info.data_offsets.0)
    }

    /// Overwrites `bytes` with the buffer called `name`, which must have that size and `dtype`.
    pub fn read(&mut self, name: &str, dtype: DType, bytes: &mut [u8]) -> Result<()> {
        let info = self.info(name)?;
        let theirs = (info.dtype, self.size_of(name)?);
        let own = (stored_type(dtype), bytes.len());
        if theirs != own {
            let [theirs, own] = [theirs, own]
                .map(|(dtype, size)| format!("{} {dtype} elements", size * 8 / dtype.bitsize()));
            return Err(self.mismatch(format!("{name:?} of {theirs} where this member has {own}")));
        }
        let outcome = self.file.read_exact_at(bytes, self.data_start + info.data_offsets.0 as u64);
        if dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        self.unread.remove(name);
        outcome.map_err(|cause| storage_error("read", &self.path, cause))
    }

    /// Fails if the buffer called `name` has another shape. A flat buffer fits any.
    pub fn check_shape(&self, name: &str, own: &[usize]) -> Result<()> {
        let theirs = &self.info(name)?.shape;
        if theirs == own || theirs.len() == 1 || own.len() == 1 {
            return Ok(());
        }
        Err(self.mismatch(format!("{name:?} of shape {theirs:?} where this member has {own:?}")))
    }

    /// Fails if a buffer has not been read, since the program would go on without it.
    pub fn check_all_read(&self) -> Result<()> {
        let unread = self.unread.first();
        unread
            .map_or(Ok(()), |name| Err(self.mismatch(format!("{name:?}, but this member has not"))))
    }

    fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).ok_or_else(|| self.mismatch(format!("no buffer called {name:?}")))
    }

    fn mismatch(&self, what: String) -> Error {
        let message = format!("the checkpoint {} has {what}", self.path.display());
        Error::new(ErrorKind::Mismatch, message)
    }
}

pub(crate) fn storage_error(action: &str, path: &Path, cause: io::Error) -> Error {
    let message = format!("cannot {action} {}: {cause} (ALLRAIL_CHECKPOINTS)", path.display());
    Error::new(ErrorKind::Storage, message)
}

/// Types that safetensors lacks are stored as bytes.
fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::U16 => Dtype::U16,
        DType::I16 => Dtype::I16,
        DType::U32 => Dtype::U32,
        DType::I32 => Dtype::I32,
        DType::U64 => Dtype::U64,
        DType::I64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::Complex64 => Dtype::C64,
        _ => Dtype::U8,
    }
}

fn hex(hash: Sha256) -> String {
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}
