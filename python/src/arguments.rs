//! Arguments as Python programs write them: sizes, times, ids, digests and element types.

use std::time::Duration;

use memra_core::DType;
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::error::{Result, invalid};
use crate::layout::DigestPrompt;

/// Makes `$type` usable as an argument, given how to read it from an object.
macro_rules! argument {
    ($type:ty, |$object:ident| $body:expr) => {
        impl pyo3::FromPyObject<'_, '_> for $type {
            type Error = pyo3::PyErr;

            fn extract(object: pyo3::Borrowed<'_, '_, pyo3::PyAny>) -> pyo3::PyResult<Self> {
                let read = |$object: &pyo3::Bound<'_, pyo3::PyAny>| -> $crate::error::Result<Self> {
                    $body
                };
                Ok(read(&object)?)
            }
        }
    };
}
pub(crate) use argument;

/// A number of bytes, given as an integer or as text such as `"64GiB"`.
#[derive(Clone, Copy)]
pub struct Size(pub u64);

argument!(Size, |object| {
    let text = object.str()?.to_cow()?.trim().to_owned();
    // A bare `G` is binary, as it is for the `memra-cache` command.
    let units = parse_size::Config::new();
    let units = if text.ends_with(['b', 'B']) { units } else { units.with_binary() };
    let refusal = |_| invalid(format!("`{text}` is not a size such as 4096, 64MiB or 1.5GB"));
    units.parse_size(&text).map(Size).map_err(refusal)
});

/// Reads a size as every class does, for code that must refuse a bad one before it can make the class.
#[pyfunction]
pub fn size_in_bytes(size: Size) -> u64 {
    size.0
}

/// A time, given in seconds.
#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

argument!(Seconds, |object| {
    let time = Duration::try_from_secs_f64(object.extract()?).ok();
    // A time that is added to the clock's must leave room for that.
    let time = time.filter(|time| time.as_secs() <= u32::MAX.into());
    time.map(Seconds).ok_or_else(|| invalid(format!("{object} is not 0 to 2**32 seconds")))
});

/// Token ids or block numbers, given as a sequence or as a one-dimensional array.
#[derive(Default)]
pub struct Ids(pub Vec<u32>);

argument!(Ids, |object| {
    if let Ok(prompt) = object.cast::<DigestPrompt>() {
        return Ok(Ids(prompt.get().0.clone()));
    }
    let list = match object.getattr_opt("tolist")? {
        Some(to_list) => to_list.call0()?,
        None => object.clone(),
    };
    match list.extract::<Vec<u32>>() {
        Err(error) if error.is_instance_of::<PyOverflowError>(object.py()) => {
            Err(invalid("an id is negative, or over 32 bits"))
        }
        ids => Ok(Ids(ids?)),
    }
});

/// A request's blocks: one table for every plane, or a table for each group of planes.
pub enum Tables {
    One(Vec<u32>),
    ByGroup(Vec<Vec<u32>>),
}

argument!(Tables, |object| {
    // A table has a length, and a block's number has none.
    if object.get_item(0).is_ok_and(|first| first.len().is_ok()) {
        let tables = object.try_iter()?.map(|table| Ok(table?.extract::<Ids>()?.0));
        return Ok(Tables::ByGroup(tables.collect::<PyResult<_>>()?));
    }
    Ok(Tables::One(object.extract::<Ids>()?.0))
});

/// Exactly `N` bytes. `what` is what an error calls them.
pub fn exactly<const N: usize>(what: &str, bytes: &[u8]) -> Result<[u8; N]> {
    bytes.try_into().map_err(|_| invalid(format!("{what} has {N} bytes, not {}", bytes.len())))
}

/// A fingerprint or digest, given as text or as bytes.
pub struct Digest(pub Vec<u8>);

argument!(Digest, |object| Ok(Digest(match object.extract::<String>() {
    Ok(text) => text.into_bytes(),
    Err(_) => object.extract::<PyBackedBytes>().map_err(PyErr::from)?.to_vec(),
})));

/// An element type, given by its name in PyTorch or NumPy, or as their object for it.
#[derive(Clone, Copy)]
pub struct ElementType(pub DType);

argument!(ElementType, |object| {
    let name = object.getattr_opt("__name__")?.unwrap_or_else(|| object.clone()).to_string();
    let types = [
        ("bool", DType::Bool),
        ("uint8", DType::U8),
        ("int8", DType::I8),
        ("uint32", DType::U32),
        ("int32", DType::I32),
        ("int64", DType::I64),
        ("float8_e4m3fn", DType::F8E4M3),
        ("float8_e5m2", DType::F8E5M2),
        ("float16", DType::F16),
        ("bfloat16", DType::BF16),
        ("float32", DType::F32),
        ("float64", DType::F64),
        ("complex64", DType::Complex32),
        ("complex128", DType::Complex64),
    ];
    choose("dtype", name.trim_start_matches("torch."), &types).map(ElementType)
});

/// The choice that is called `name`, or an error that lists them all.
pub fn choose<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|(known, _)| *known == name);
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        invalid(format!("the {what} `{name}` is not one of {}", names.join(", ")))
    })
}

/// Calls a builder's method for each of the optional arguments that was given.
macro_rules! with_options {
    ($builder:expr, $($method:ident($option:expr)),* $(,)?) => {{
        let builder = $builder;
        $(let builder = match $option {
            Some(value) => builder.$method(value),
            None => builder,
        };)*
        builder
    }};
}
pub(crate) use with_options;
