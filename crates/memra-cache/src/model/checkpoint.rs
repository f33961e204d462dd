//! What is true at one position only.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Layout;
use crate::error::{Error, Result};
use crate::model::Shape;

/// A stored checkpoint's description: enough to allocate for it before restoring.
#[derive(Debug)]
pub struct Checkpoint {
    /// From the end of its pages to its position.
    pub(crate) tokens: Range<usize>,
    /// By plane number: the size of each state or logits plane that is present.
    pub(crate) sizes: Box<[Option<usize>]>,
    pub(crate) metadata: Metadata,
    pub(crate) shape: Shape,
    pub(crate) has_logits: bool,
}

impl Checkpoint {
    pub(crate) fn new(
        layout: &Layout,
        tokens: Range<usize>,
        sizes: Box<[Option<usize>]>,
        metadata: Metadata,
        opaque: bool,
    ) -> Self {
        let mut planes = layout.planes().iter().zip(&sizes);
        let has_logits =
            planes.any(|(plane, size)| plane.kind == crate::model::Kind::Logits && size.is_some());
        let shape = Shape::checkpoint(layout, tokens.clone(), &sizes, opaque);
        Self { tokens, sizes, metadata, shape, has_logits }
    }

    /// How many tokens the state has consumed.
    pub fn position(&self) -> usize {
        self.tokens.end
    }

    /// The size in bytes of a state or logits plane, or `None` if the checkpoint lacks it.
    pub fn plane_bytes(&self, plane: usize) -> Option<usize> {
        self.sizes.get(plane).copied().flatten()
    }

    /// What the engine stored beside the planes.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Whether it has logits.
    pub fn has_logits(&self) -> bool {
        self.has_logits
    }

    /// Whether it has every plane that `sizes` gives a size.
    pub(crate) fn covers(&self, sizes: &[Option<usize>]) -> bool {
        self.sizes.iter().zip(sizes).all(|(ours, theirs)| ours.is_some() || theirs.is_none())
    }
}

/// A few named values that go with a checkpoint, such as a drafter window's base and length.
///
/// ```
/// use memra_cache::{Metadata, Value};
///
/// let metadata = Metadata::new().with("base", 4096)?.with("scale", 0.5)?;
/// assert_eq!(metadata.get("base"), Some(&Value::Int(4096)));
/// # Ok::<(), memra_cache::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(BTreeMap<String, Value>);

/// One value in [`Metadata`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// A whole number.
    Int(i64),
    /// A real number, kept bit for bit.
    Float(f64),
    /// Text.
    Text(String),
    /// Raw bytes.
    Bytes(Vec<u8>),
}

impl Metadata {
    /// The most that names and values may take together, with 9 bytes for each pair.
    pub const MAX_BYTES: usize = 16 << 10;

    /// No values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a value.
    pub fn with(mut self, name: impl Into<String>, value: impl Into<Value>) -> Result<Self> {
        self.0.insert(name.into(), value.into());
        Error::check_limit("the size of the metadata in bytes", self.bytes(), Self::MAX_BYTES)?;
        Ok(self)
    }

    /// The value called `name`.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    /// Every value, in the order of their names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// Comparable bit for bit, NaNs too.
    pub(crate) fn to_tagged(&self) -> Vec<(String, (u8, Vec<u8>))> {
        self.iter().map(|(name, value)| (name.to_owned(), value.to_tagged())).collect()
    }

    pub(crate) fn bytes(&self) -> usize {
        let size = |value: &Value| match value {
            Value::Int(_) | Value::Float(_) => 8,
            Value::Text(text) => text.len(),
            Value::Bytes(bytes) => bytes.len(),
        };
        self.iter().map(|(name, value)| 9 + name.len() + size(value)).sum()
    }
}

impl Value {
    /// As it is stored and hashed.
    pub(crate) fn to_tagged(&self) -> (u8, Vec<u8>) {
        match self {
            Self::Int(number) => (0, number.to_le_bytes().into()),
            Self::Float(number) => (1, number.to_le_bytes().into()),
            Self::Text(text) => (2, text.as_bytes().into()),
            Self::Bytes(bytes) => (3, bytes.clone()),
        }
    }

    pub(crate) fn from_tagged(tag: u8, bytes: &[u8]) -> Option<Self> {
        Some(match tag {
            0 => Self::Int(i64::from_le_bytes(bytes.try_into().ok()?)),
            1 => Self::Float(f64::from_le_bytes(bytes.try_into().ok()?)),
            2 => Self::Text(str::from_utf8(bytes).ok()?.into()),
            3 => Self::Bytes(bytes.into()),
            _ => return None,
        })
    }
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

value_from!(i64 => Int, i32 => Int, u32 => Int, f64 => Float, &str => Text, String => Text, Vec<u8> => Bytes);
