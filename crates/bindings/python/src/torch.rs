//! Borrows the memory of PyTorch's tensors, without linking to PyTorch.

use crate::buffer::{BadBuffer, Buffer, Owner};
use crate::calls::{CallArguments, Object};
use crate::format::Format;
use allrail::Group;
use allrail::unstable::Mode;
use allrail_types::{NumberKind, Operation};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyString, PyType};
use pyo3::{IntoPyObjectExt, intern};

/// PyTorch copies longer lists of tensors itself, since it does so without the GIL.
const MAX_LIST_BYTES: usize = 1 << 20;

static TENSOR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
static NUMERIC_DTYPES: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
static TO_DLPACK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

fn number<'py>(object: &Bound<'py, PyAny>, method: &Bound<'py, PyString>) -> PyResult<usize> {
    object.call_method0(method)?.extract()
}

/// Returns an alias of a tensor, after checking that its storage has not been freed. `storage` is
/// its method `untyped_storage`.
///
/// A capsule holds only the tensor, whose storage the program can replace. The alias keeps it
/// alive.
pub fn alias<'py>(
    tensor: &Bound<'py, PyAny>,
    storage: &Bound<'py, PyAny>,
) -> Result<Bound<'py, PyAny>, BadBuffer> {
    let py = tensor.py();
    // PyTorch refuses to export a tensor with gradients, and `Buffer::of` refuses a strided one.
    // Their messages are better than any given here.
    if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
        || !tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
    {
        return Ok(tensor.clone());
    }
    let count = number(tensor, intern!(py, "numel"))?;
    check_storage(tensor, &storage.call0()?, count, number(tensor, intern!(py, "element_size"))?)?;
    Ok(tensor.call_method0(intern!(py, "detach"))?)
}

fn check_storage<'py>(
    tensor: &Bound<'py, PyAny>,
    storage: &Bound<'py, PyAny>,
    count: usize,
    element_size: usize,
) -> Result<(), BadBuffer> {
    let py = tensor.py();
    let end = number(tensor, intern!(py, "storage_offset"))?.saturating_add(count);
    if count > 0 && end.saturating_mul(element_size) > number(storage, intern!(py, "nbytes"))? {
        return Err("has no storage for all its elements".into());
    }
    Ok(())
}

/// The memory of a `torch.Tensor` of numbers whose values lie in host memory, in order.
fn plain(tensor: &Bound<'_, PyAny>) -> Result<Buffer, BadBuffer> {
    let py = tensor.py();
    if !tensor.is_exact_instance(TENSOR.import(py, "torch", "Tensor")?)
        // PyTorch's dispatcher warns that a collective has no gradient.
        || tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
        || tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
    {
        return Err("is not a plain tensor".into());
    }
    let capsule = TO_DLPACK.import(py, "torch._C", "_to_dlpack")?.call1((tensor,))?;
    let mut buffer = Buffer::of(&capsule)?;
    let Format::Number(dtype) = buffer.format else { return Err("holds no numbers".into()) };
    if dtype.kind() == Some(NumberKind::Complex)
        && tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?
    {
        return Err("is not a plain tensor".into());
    }
    // Integers of fewer than eight bits are exported as bytes.
    let numeric = || NUMERIC_DTYPES.import(py, "allrail.torch._buffers", "NUMERIC_DTYPES");
    if dtype.size() == 1 && !numeric()?.contains(tensor.getattr(intern!(py, "dtype"))?)? {
        return Err("holds no numbers".into());
    }
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    check_storage(tensor, &storage, buffer.len / dtype.size(), dtype.size())?;
    buffer.owner = Owner::Tensor(capsule.unbind(), storage.unbind());
    Ok(buffer)
}

/// A list with a tensor for each rank, and a copy of them all, end to end.
struct Blocks<'py> {
    list: Bound<'py, PyList>,
    tensors: Vec<Buffer>,
    flat: Buffer,
}

impl<'py> Blocks<'py> {
    fn new(list: &Bound<'py, PyList>, ranks: usize) -> Option<Self> {
        let tensors: Vec<_> =
            list.iter().map(|tensor| plain(&tensor).ok()).collect::<Option<_>>()?;
        let format = tensors.first()?.format;
        let len = tensors.iter().map(|tensor| tensor.len).sum();
        let is_uniform = tensors.iter().all(|tensor| tensor.format == format);
        (is_uniform && tensors.len() == ranks && len <= MAX_LIST_BYTES).then(|| Self {
            list: list.clone(),
            tensors,
            flat: Buffer::zeros(format, len),
        })
    }

    fn counts(&self) -> Vec<usize> {
        self.tensors.iter().map(|tensor| tensor.len / tensor.format.size()).collect()
    }

    fn is_even(&self) -> bool {
        self.tensors.iter().all(|tensor| tensor.len == self.tensors[0].len)
    }

    /// Each tensor that has elements, with the start of its block in the copy.
    fn blocks(&self) -> impl Iterator<Item = (&Buffer, *mut u8)> {
        self.tensors.iter().filter(|tensor| tensor.len > 0).scan(self.flat.start, |next, tensor| {
            Some((tensor, std::mem::replace(next, next.wrapping_add(tensor.len))))
        })
    }

    fn copy_in(&self) {
        for (tensor, block) in self.blocks() {
            // SAFETY: the copy has room for every tensor, and no call is using it.
            unsafe { block.copy_from_nonoverlapping(tensor.start, tensor.len) };
        }
    }

    fn copy_back(&self) {
        for (tensor, block) in self.blocks() {
            // SAFETY: as in `copy_in`.
            unsafe { block.copy_to_nonoverlapping(tensor.start, tensor.len) };
        }
    }
}

/// The counts of an all-to-all that shares the rows of `tensor` equally.
fn equal_shares(tensor: &Bound<'_, PyAny>, ranks: usize) -> Option<Vec<usize>> {
    let py = tensor.py();
    let count = number(tensor, intern!(py, "numel")).ok()?;
    tensor.len().ok()?.is_multiple_of(ranks).then(|| vec![count / ranks; ranks])
}

/// Makes a call on plain tensors, or a blocking call on short lists of them. Returns a queued call's
/// handle, and true for a blocking call.
///
/// For any other tensors it does nothing, and returns `None` or raises `InvalidError`. The backend's
/// general path then makes the call, so the two must describe a call to the other ranks in the same way.
pub fn try_call<'py>(
    py: Python<'py>,
    group: &Group,
    mut arguments: CallArguments<'_>,
    objects: [Object<'_, 'py>; 2],
    mode: Mode,
) -> PyResult<Option<Py<PyAny>>> {
    let ranks = group.size();
    let mut lists = [None, None];
    for (blocks, object) in lists.iter_mut().zip(objects) {
        if let Some(list) = object.and_then(|object| object.cast::<PyList>().ok()) {
            let Some(borrowed) = Blocks::new(list, ranks).filter(|_| mode == Mode::Blocking) else {
                return Ok(None);
            };
            *blocks = Some(borrowed);
        }
    }
    if arguments.name == Operation::AllToAll.name() {
        let counts = |at: usize| match &lists[at] {
            Some(blocks) => Some(blocks.counts()),
            None => equal_shares(objects[at]?, ranks),
        };
        let (Some(sends), Some(receives)) = (counts(0), counts(1)) else { return Ok(None) };
        arguments.counts = Some(sends);
        arguments.receives = Some(receives);
    } else if !lists.iter().flatten().all(Blocks::is_even) {
        return Ok(None);
    }
    if matches!(&lists, [Some(input), Some(output)] if input.list.is(&output.list)) {
        return Ok(None);
    }
    lists[0].as_ref().inspect(|input| input.copy_in());
    let buffer_of = |object: &Bound<'py, PyAny>| {
        let blocks = lists.iter().flatten().find(|blocks| blocks.list.is(object));
        blocks.and_then(|blocks| blocks.flat.shared()).map_or_else(|| plain(object), Ok)
    };
    let call = arguments.check(py, group, objects, buffer_of)?;
    if mode == Mode::Queued {
        return call.queue(py, group)?.into_py_any(py).map(Some);
    }
    call.run(py, group)?;
    lists[1].as_ref().inspect(|output| output.copy_back());
    true.into_py_any(py).map(Some)
}
