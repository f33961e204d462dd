use std::ffi::c_void;
use std::ptr::NonNull;

use memra_core::Device;

use super::{Abi, Tensor, ffi};
use crate::element::alignment;
use crate::layout::{self, Layout};
use crate::{Description, Error, MAX_RANK, Provider, ProviderKind, Root};

impl Tensor {
    /// Takes ownership of a peer's tensor, which must be on `device`. Pinned memory (`kDLCUDAHost`)
    /// can be imported for the CPU or for a GPU.
    ///
    /// Its deleter runs once, when the tensor and its keep-alive handles are gone and fenced work
    /// has finished. On an error the deleter has not run, and the caller still owns the tensor.
    /// So rename a Python capsule to `used_dltensor` or `used_dltensor_versioned` only on success.
    ///
    /// # Safety
    ///
    /// `managed` points to a valid struct of that `abi`, whose deleter can run on any thread. The
    /// peer's work on the elements is finished, or is ordered before ours, and the peer does not
    /// race with our borrows of them or our fenced work.
    pub unsafe fn import(
        device: &Device,
        managed: NonNull<c_void>,
        abi: Abi,
    ) -> Result<Self, Error> {
        // SAFETY: the caller's promise.
        let (tensor, flags, deleter) = unsafe { read(managed, abi)? };
        let dtype = tensor.dtype.dtype();
        let dtype = dtype.ok_or_else(|| invalid(format!("no dtype matches {:?}", tensor.dtype)))?;
        let kind = kind(tensor.device, device)?;
        // SAFETY: a valid tensor's arrays are null or have `ndim` entries.
        let (shape, strides) = unsafe { dimensions(&tensor)? };
        let reach = layout::reach(&shape, &strides, dtype.size())?;
        let len = reach.end.abs_diff(reach.start);
        if tensor.data.is_null() && len > 0 {
            return Err(Error::NullAddress);
        }
        let first = (tensor.data.expose_provenance() as u64).checked_add(tensor.byte_offset);
        let lowest = first.and_then(|first| first.checked_add_signed(reach.start as i64));
        let lowest = lowest.ok_or(Error::Overflow("tensor's address"))?;

        let mut description = Description::elements(kind, dtype, len / dtype.size())
            .allocated_at(device.id(), lowest)
            .with_alignment(if len == 0 { 1 } else { alignment(dtype) });
        description.host_access = kind != ProviderKind::Cuda;
        description.read_only = flags & ffi::READ_ONLY != 0;
        let foreign = Foreign { description, managed, deleter, _device: device.clone() };
        let root = Root::import(foreign).map_err(|mut refused| {
            refused.owner.deleter = None;
            refused.error
        })?;
        let layout = Layout::strided(root.extent(), dtype, &shape, &strides);
        let layout = layout.expect("the root was sized from this layout");
        let has_foreign_gaps = !layout.is_nested() || layout.len() * dtype.size() != len;
        Ok(Self { root, layout, has_foreign_gaps })
    }
}

struct Foreign {
    description: Description,
    managed: NonNull<c_void>,
    deleter: Option<ffi::Deleter>,
    _device: Device,
}

// SAFETY: the pointer is only passed to the deleter, which the importer said can run anywhere.
unsafe impl Send for Foreign {}
// SAFETY: `&Foreign` gives no access to the pointer.
unsafe impl Sync for Foreign {}

// SAFETY: the importer promised it for the elements, and `Tensor` lets nobody reach the gaps.
unsafe impl Provider for Foreign {
    fn describe(&mut self) -> Description {
        self.description.clone()
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        if let Some(deleter) = self.deleter {
            // SAFETY: we own the tensor, and nothing uses it any more.
            unsafe { deleter(self.managed.as_ptr()) }
        }
    }
}

/// The tensor, its flags and its deleter.
unsafe fn read(
    managed: NonNull<c_void>,
    abi: Abi,
) -> Result<(ffi::Tensor, u64, Option<ffi::Deleter>), Error> {
    if abi == Abi::Legacy {
        // SAFETY: the caller names the struct.
        let legacy = unsafe { managed.cast::<ffi::Legacy>().read() };
        return Ok((legacy.tensor, 0, legacy.deleter));
    }
    // SAFETY: every major version starts with its number. Nothing else can be relied on.
    let ffi::Version { major, minor } = unsafe { managed.cast().read() };
    if major != ffi::VERSION.major {
        return Err(invalid(format!("its version is {major}.{minor}, not 1.x")));
    }
    // SAFETY: it is the version we know.
    let versioned = unsafe { managed.cast::<ffi::Versioned>().read() };
    Ok((versioned.tensor, versioned.flags, versioned.deleter))
}

fn kind(theirs: ffi::Device, device: &Device) -> Result<ProviderKind, Error> {
    let ours = ffi::Device::of(device);
    match (theirs.device_type, ours.map(|ours| ours.device_type)) {
        (ffi::CPU, Some(ffi::CPU)) => Ok(ProviderKind::Cpu),
        (ffi::CUDA_HOST, Some(_)) => Ok(ProviderKind::Pinned),
        (ffi::CUDA, _) if ours == Some(theirs) => Ok(ProviderKind::Cuda),
        _ => Err(invalid(format!("it is on {theirs:?}, not on {device:?}"))),
    }
}

unsafe fn dimensions(tensor: &ffi::Tensor) -> Result<(Vec<usize>, Vec<isize>), Error> {
    let ndim = tensor.ndim;
    let rank = usize::try_from(ndim).map_err(|_| invalid(format!("it has {ndim} dimensions")))?;
    if rank > MAX_RANK {
        return Err(Error::RankTooLarge(rank));
    }
    if rank > 0 && tensor.shape.is_null() {
        return Err(invalid("it has no shape".into()));
    }
    // SAFETY: the array has `rank` entries.
    let shape: Vec<usize> = unsafe { entries(tensor.shape, rank, "size")? };
    if tensor.strides.is_null() {
        let strides = layout::row_major(&shape, 1)?.to_vec();
        return Ok((shape, strides));
    }
    // SAFETY: as above.
    Ok((shape, unsafe { entries(tensor.strides, rank, "stride")? }))
}

unsafe fn entries<T: TryFrom<i64>>(
    array: *const i64,
    len: usize,
    what: &str,
) -> Result<Vec<T>, Error> {
    // SAFETY: the caller says that `len` entries are there.
    let values = (0..len).map(|index| unsafe { array.add(index).read() });
    values.map(|v| T::try_from(v).map_err(|_| invalid(format!("it has a {what} of {v}")))).collect()
}

fn invalid(why: String) -> Error {
    Error::DlPack(why)
}
