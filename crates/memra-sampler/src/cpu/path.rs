use super::loops::Loops;

/// An implementation of the CPU sampler. All of them draw the same token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CpuPath {
    /// The plain reference. It sorts every row and allocates, and is for checking the others.
    Scalar,
    /// Vectorised for the target that the crate is compiled for, such as NEON.
    Portable,
    /// AVX2 with FMA.
    Avx2,
    /// AVX-512F.
    Avx512,
}

impl CpuPath {
    /// The paths that this processor can run, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let all = [Self::Scalar, Self::Portable, Self::Avx2, Self::Avx512];
        all.into_iter().filter(|&path| Loops::of(path).is_some())
    }

    /// The fastest path that this processor can run.
    pub fn fastest() -> Self {
        Self::available().last().unwrap_or(Self::Portable)
    }
}
