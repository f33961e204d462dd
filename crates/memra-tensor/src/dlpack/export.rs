use std::ffi::c_void;
use std::ptr::{self, NonNull};

use memra_core::Device;

use super::{Abi, Tensor, ffi};
use crate::{Error, ProviderKind, Refused, Root};

impl Tensor {
    /// Hands the tensor to a peer, which must call its deleter once. Waits for fenced work, so the
    /// peer can use the elements on any stream.
    ///
    /// `device` is where the memory is, or what it was pinned through: it then leaves as
    /// `kDLCUDAHost`. A read-only tensor is flagged so, and is refused in the legacy struct, which
    /// has no flags.
    pub fn export(self, device: &Device, abi: Abi) -> Result<NonNull<c_void>, Refused<Box<Self>>> {
        let mut tensor = match self.prepare(device, abi) {
            Ok(tensor) => tensor,
            Err(error) => return Err(Refused { error, owner: Box::new(self) }),
        };
        let sizes = self.layout.shape.iter().map(|&size| size as i64);
        let mut dims: Vec<i64> =
            sizes.chain(self.layout.strides.iter().map(|&s| s as i64)).collect();
        tensor.shape = dims.as_mut_ptr();
        tensor.strides = tensor.shape.wrapping_add(self.layout.shape.len());
        let context = ptr::null_mut();
        let flags = if self.root.is_read_only() { ffi::READ_ONLY } else { 0 };
        Ok(match abi {
            Abi::Legacy => {
                let deleter: Option<ffi::Deleter> = Some(delete::<ffi::Legacy>);
                leak(ffi::Legacy { tensor, context, deleter }, dims, self.root)
            }
            Abi::Versioned => {
                let deleter: Option<ffi::Deleter> = Some(delete::<ffi::Versioned>);
                let version = ffi::VERSION;
                leak(ffi::Versioned { version, context, deleter, flags, tensor }, dims, self.root)
            }
        })
    }

    /// The struct, less its shape and strides, once the memory is ready to leave.
    fn prepare(&self, device: &Device, abi: Abi) -> Result<ffi::Tensor, Error> {
        let view = self.view();
        device.check_owns("the tensor", view.device_id())?;
        if abi == Abi::Legacy && self.root.is_read_only() {
            return Err(Error::ReadOnly);
        }
        let unsupported = || self.root.storage.unsupported("DLPack export");
        let address = if view.is_empty() { 0 } else { view.address() as usize };
        let pinned = device.is_cuda() && view.provider_kind() == ProviderKind::Pinned;
        let place = if pinned { Some(ffi::Device::PINNED) } else { ffi::Device::of(device) };
        let tensor = ffi::Tensor {
            data: ptr::with_exposed_provenance_mut(address),
            device: place.ok_or_else(unsupported)?,
            ndim: view.shape().len() as i32,
            dtype: ffi::DataType::of(view.dtype()).ok_or_else(unsupported)?,
            shape: ptr::null_mut(),
            strides: ptr::null_mut(),
            byte_offset: 0,
        };
        if tensor.device.device_type == ffi::CPU && !self.root.storage.description.host_access {
            return Err(unsupported());
        }
        view.synchronize()?;
        Ok(tensor)
    }
}

/// The struct comes first, so the pointer that the deleter is given is also the allocation's.
#[repr(C)]
struct Exported<Managed> {
    managed: Managed,
    dims: Vec<i64>,
    root: Root,
}

fn leak<Managed>(managed: Managed, dims: Vec<i64>, root: Root) -> NonNull<c_void> {
    NonNull::from(Box::leak(Box::new(Exported { managed, dims, root }))).cast()
}

unsafe extern "C" fn delete<Managed>(managed: *mut c_void) {
    if !managed.is_null() {
        // SAFETY: the pointer came from `leak`, and the protocol calls the deleter once.
        drop(unsafe { Box::from_raw(managed.cast::<Exported<Managed>>()) });
    }
}
