use std::marker::PhantomData;

/// How a kernel's Rust twin moves bytes. On the simulated back end, this is where they get damaged.
#[derive(Debug)]
pub struct Link<'a> {
    #[cfg(feature = "testing")]
    pub(crate) faults: Option<&'a mut crate::testing::Faults>,
    _borrow: PhantomData<&'a mut ()>,
}

impl Link<'_> {
    pub(crate) fn reliable() -> Self {
        Self {
            #[cfg(feature = "testing")]
            faults: None,
            _borrow: PhantomData,
        }
    }

    /// Whether [`copy`](Self::copy) is a plain `memcpy`. If so, a twin may move the bytes itself.
    pub fn is_reliable(&self) -> bool {
        #[cfg(feature = "testing")]
        return self.faults.is_none();
        #[cfg(not(feature = "testing"))]
        true
    }

    /// Copies `bytes` bytes.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid and must not overlap.
    pub unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.carry(to, from, bytes, false) }
    }

    /// Like [`copy`](Self::copy), between two devices.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    pub(crate) unsafe fn copy_peer(&mut self, to: u64, from: u64, bytes: usize) {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.carry(to, from, bytes, true) }
    }

    unsafe fn carry(&mut self, to: u64, from: u64, bytes: usize, _peer: bool) {
        if bytes == 0 {
            return;
        }
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            #[cfg(feature = "testing")]
            if let Some(faults) = &mut self.faults {
                return faults.copy(to as *mut u8, from as *const u8, bytes, _peer);
            }
            std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes);
        }
    }
}
