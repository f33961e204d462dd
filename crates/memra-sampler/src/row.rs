use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::Result;
use crate::error::{check_length, check_range};

/// One row of logits in host memory, perhaps with a grammar mask.
///
/// A slice, array or `Vec` of `f32`, `f16` or `bf16` converts into it. Slice a padded row down to
/// the vocabulary.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    pub(crate) logits: Logits<'a>,
    pub(crate) mask: Option<&'a [u32]>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Logits<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
}

impl<'a> Row<'a> {
    /// Allows only the tokens whose bits are set: token `t` is bit `t % 32` of word `t / 32`, as
    /// in llguidance and xgrammar. Bits past the vocabulary are ignored.
    pub fn masked(logits: impl Into<Self>, mask: &'a [u32]) -> Self {
        Self { mask: Some(mask), ..logits.into() }
    }

    pub(crate) fn check(&self, vocabulary: usize) -> Result<()> {
        check_length("the row's length", self.logits.len(), vocabulary)?;
        self.mask.map_or(Ok(()), |mask| check_mask(mask.len(), vocabulary))
    }
}

pub(crate) fn check_mask(words: usize, vocabulary: usize) -> Result<()> {
    check_range("a mask's length in words", words, vocabulary.div_ceil(32), u32::MAX as usize)
}

impl Logits<'_> {
    pub(crate) fn len(self) -> usize {
        match self {
            Self::F32(logits) => logits.len(),
            Self::F16(logits) => logits.len(),
            Self::Bf16(logits) => logits.len(),
        }
    }

    pub(crate) fn get(self, id: usize) -> f32 {
        match self {
            Self::F32(logits) => logits[id],
            Self::F16(logits) => logits[id].to_f32(),
            Self::Bf16(logits) => logits[id].to_f32(),
        }
    }

    pub(crate) fn widen(self, into: &mut [f32]) {
        match self {
            Self::F32(logits) => into.copy_from_slice(logits),
            Self::F16(logits) => logits.convert_to_f32_slice(into),
            Self::Bf16(logits) => {
                for (wide, logit) in into.iter_mut().zip(logits) {
                    *wide = f32::from_bits(u32::from(logit.to_bits()) << 16);
                }
            }
        }
    }
}

macro_rules! rows_of {
    ($($element:ty => $variant:ident),*) => {$(
        impl<'a> From<&'a [$element]> for Row<'a> {
            fn from(logits: &'a [$element]) -> Self {
                Self { logits: Logits::$variant(logits), mask: None }
            }
        }

        impl<'a, const N: usize> From<&'a [$element; N]> for Row<'a> {
            fn from(logits: &'a [$element; N]) -> Self {
                logits.as_slice().into()
            }
        }

        impl<'a> From<&'a Vec<$element>> for Row<'a> {
            fn from(logits: &'a Vec<$element>) -> Self {
                logits.as_slice().into()
            }
        }
    )*};
}

rows_of!(f32 => F32, f16 => F16, bf16 => Bf16);
