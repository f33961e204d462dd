use half::{bf16, f16};
use memra_core::DType;

use crate::Error;

/// The Rust type of a [`DType`]'s elements. It has no padding, and the trait is sealed.
///
/// The complex types need the feature `num-complex-0-4`.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The dtype that this type stands for.
    const DTYPE: DType;
}

/// The bits of an 8-bit float with four exponent bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct F8E4M3(pub u8);

/// The bits of an 8-bit float with five exponent bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct F8E5M2(pub u8);

mod sealed {
    /// Implementers have no padding, and but for `bool` every bit pattern is a value.
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),* $(,)?) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
        const _: () = assert!(size_of::<$rust>() == DType::$dtype.size());
        const _: () = assert!(align_of::<$rust>() == alignment(DType::$dtype));
    )*};
}

elements! {
    bool => Bool, u8 => U8, i8 => I8, u32 => U32, i32 => I32, i64 => I64,
    F8E4M3 => F8E4M3, F8E5M2 => F8E5M2, f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
}
#[cfg(feature = "num-complex-0-4")]
elements!(num_complex::Complex32 => Complex32, num_complex::Complex64 => Complex64);

/// The type of a complex number's parts; any other type is its own.
pub(crate) const fn real_part(dtype: DType) -> DType {
    match dtype {
        DType::Complex32 => DType::F32,
        DType::Complex64 => DType::F64,
        other => other,
    }
}

pub(crate) const fn alignment(dtype: DType) -> usize {
    real_part(dtype).size()
}

/// Checks that `T` is the Rust type of `actual`.
pub(crate) fn expect<T: Element>(actual: DType) -> Result<(), Error> {
    if T::DTYPE == actual {
        return Ok(());
    }
    Err(Error::DTypeMismatch { expected: T::DTYPE, actual })
}

/// Checks that `bytes` are values of `T`. A device can write anything into a tensor of bools.
pub(crate) fn validate<T: Element>(bytes: &[u8]) -> Result<(), Error> {
    if T::DTYPE != DType::Bool {
        return Ok(());
    }
    match bytes.iter().position(|&byte| byte > 1) {
        None => Ok(()),
        Some(index) => Err(Error::InvalidBool { index, byte: bytes[index] }),
    }
}

pub(crate) fn as_bytes<T: Element>(elements: &[T]) -> &[u8] {
    // SAFETY: elements have no padding.
    unsafe { std::slice::from_raw_parts(elements.as_ptr().cast(), size_of_val(elements)) }
}
