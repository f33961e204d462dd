//! The structs and codes of `dlpack.h`, version 1.

use std::ffi::c_void;

use memra_core::DType;

/// The first version with codes for 8-bit floats.
pub(super) const VERSION: Version = Version { major: 1, minor: 1 };
pub(super) const READ_ONLY: u64 = 1;

pub(super) const CPU: i32 = 1;
pub(super) const CUDA: i32 = 2;
pub(super) const CUDA_HOST: i32 = 3;

const TYPE_CODES: [(DType, u8); 14] = [
    (DType::I8, 0),
    (DType::I32, 0),
    (DType::I64, 0),
    (DType::U8, 1),
    (DType::U32, 1),
    (DType::F16, 2),
    (DType::F32, 2),
    (DType::F64, 2),
    (DType::BF16, 4),
    (DType::Complex32, 5),
    (DType::Complex64, 5),
    (DType::Bool, 6),
    (DType::F8E4M3, 10),
    (DType::F8E5M2, 12),
];

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Version {
    pub(super) major: u32,
    pub(super) minor: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub(super) struct Device {
    pub(super) device_type: i32,
    pub(super) device_id: i32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub(super) struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Tensor {
    pub(super) data: *mut c_void,
    pub(super) device: Device,
    pub(super) ndim: i32,
    pub(super) dtype: DataType,
    pub(super) shape: *mut i64,
    pub(super) strides: *mut i64,
    pub(super) byte_offset: u64,
}

pub(super) type Deleter = unsafe extern "C" fn(*mut c_void);

#[repr(C)]
pub(super) struct Legacy {
    pub(super) tensor: Tensor,
    pub(super) context: *mut c_void,
    pub(super) deleter: Option<Deleter>,
}

#[repr(C)]
pub(super) struct Versioned {
    pub(super) version: Version,
    pub(super) context: *mut c_void,
    pub(super) deleter: Option<Deleter>,
    pub(super) flags: u64,
    pub(super) tensor: Tensor,
}

impl DataType {
    pub(super) fn of(dtype: DType) -> Option<Self> {
        let &(_, code) = TYPE_CODES.iter().find(|(known, _)| *known == dtype)?;
        Some(Self { code, bits: (dtype.size() * 8) as u8, lanes: 1 })
    }

    pub(super) fn dtype(self) -> Option<DType> {
        TYPE_CODES.iter().map(|&(dtype, _)| dtype).find(|&dtype| Self::of(dtype) == Some(self))
    }
}

impl Device {
    pub(super) const PINNED: Self = Self { device_type: CUDA_HOST, device_id: 0 };

    /// DLPack's name for `device`. It has none for a host device that is not the CPU.
    pub(super) fn of(device: &memra_core::Device) -> Option<Self> {
        if device.id() == memra_core::DeviceId::CPU {
            return Some(Self { device_type: CPU, device_id: 0 });
        }
        Some(Self { device_type: CUDA, device_id: device.cuda_ordinal()?.try_into().ok()? })
    }
}
