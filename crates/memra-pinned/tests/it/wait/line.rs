use std::cell::RefCell;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use memra_core::testing::{on_every_backend, on_every_pair};
use memra_pinned::wait::{Driver, Line, Slot};

const OWN: u32 = 7;
const STATUS: i32 = 714;
const FOREIGN: i32 = 201;
const DEVICE_ADDRESS: u64 = 0x1000;

/// Logs each call with the context that it was made in. A stream is just its context's number.
struct Fake {
    log: RefCell<Vec<String>>,
    failing: &'static str,
    page: [AtomicU64; 8],
}

/// A counted handle, which tells a leak from a drop.
struct Held(u32, Rc<()>);

impl Fake {
    fn failing(failing: &'static str) -> Self {
        Self { log: RefCell::default(), failing, page: [u64::MAX; 8].map(AtomicU64::new) }
    }

    fn call(&self, call: &str, context: u32) -> Result<(), i32> {
        assert_eq!(context, OWN, "{call} was made in another context");
        self.log.borrow_mut().push(call.to_owned());
        if call.split(' ').next() == Some(self.failing) { Err(STATUS) } else { Ok(()) }
    }

    fn calls(&self) -> String {
        self.log.take().join(", ")
    }
}

thread_local!(static HANDLES: Rc<()> = Rc::new(()));

fn held() -> Held {
    Held(OWN, HANDLES.with(Rc::clone))
}

fn handles_held() -> usize {
    HANDLES.with(Rc::strong_count) - 1
}

unsafe impl Driver for &Fake {
    type Context = Held;
    type Page = Held;
    type Stream = u32;
    type Error = i32;

    fn retain(&self) -> Result<Held, i32> {
        self.call("retain", OWN).map(|()| held())
    }

    fn allocate(&self, context: &Held) -> Result<Held, i32> {
        self.call("allocate", context.0).map(|()| held())
    }

    fn map(&self, context: &Held, _: &Held) -> Result<(NonNull<u8>, u64), i32> {
        self.call("map", context.0).map(|()| (NonNull::from(&self.page).cast(), DEVICE_ADDRESS))
    }

    fn check_stream(&self, context: &Held, stream: &u32) -> Result<(), i32> {
        if *stream == context.0 { Ok(()) } else { Err(FOREIGN) }
    }

    unsafe fn store(&self, context: &Held, _: &u32, address: u64, value: u64) -> Result<(), i32> {
        self.call(&format!("store {value} at {address:#x}"), context.0)?;
        self.page[(address - DEVICE_ADDRESS) as usize / 8].store(value, Ordering::Release);
        Ok(())
    }

    fn drain(&self, context: &Held) -> Result<(), i32> {
        self.call("drain", context.0)
    }

    fn free(&self, context: &Held, page: Held) {
        self.call("free", context.0).unwrap();
        drop(page.1);
    }

    fn release(&self, context: Held) {
        self.call("release", context.0).unwrap();
    }
}

fn built(fake: &Fake) -> Line<&Fake> {
    let line = Line::new(fake).unwrap();
    assert_eq!(fake.calls(), "retain, allocate, map");
    line
}

#[test]
fn a_failed_construction_gives_back_what_it_took_and_keeps_the_status() {
    for (step, calls) in [
        ("retain", "retain"),
        ("allocate", "retain, allocate, release"),
        ("map", "retain, allocate, map, free, release"),
    ] {
        let fake = Fake::failing(step);
        assert_eq!(Line::new(&fake).unwrap_err(), STATUS);
        assert_eq!((&*fake.calls(), handles_held()), (calls, 0));
    }
}

#[test]
fn the_words_start_at_zero_and_slot_n_is_at_byte_8n() {
    let fake = Fake::failing("");
    let line = built(&fake);
    assert_eq!(Slot::ALL.map(|slot| line.load(slot)), [0; 8]);
    line.store(&OWN, Slot::ALL[3], 5).unwrap();
    assert_eq!(fake.calls(), "store 5 at 0x1018");
    assert_eq!(Slot::ALL.map(|slot| line.load(slot)), [0, 0, 0, 5, 0, 0, 0, 0]);
    assert_eq!(line.lend(&OWN, Slot::ALL[7]), Ok(0x1038));
}

#[test]
fn sequence_numbers_compare_with_wrap_around() {
    let fake = Fake::failing("");
    let (line, slot) = (built(&fake), Slot::ALL[0]);
    let reached = || [u64::MAX - 1, u64::MAX, 0, 1, 2].map(|n| line.has_reached(slot, n));
    line.store(&OWN, slot, u64::MAX - 1).unwrap();
    assert_eq!(reached(), [true, false, false, false, false]);
    line.store(&OWN, slot, 1).unwrap();
    assert_eq!(reached(), [true, true, true, true, false]);
}

#[test]
fn a_stream_of_another_context_is_refused_before_any_write() {
    let fake = Fake::failing("");
    let line = built(&fake);
    assert_eq!(line.store(&(OWN + 1), Slot::ALL[0], 1), Err(FOREIGN));
    assert_eq!(line.lend(&(OWN + 1), Slot::ALL[0]), Err(FOREIGN));
    drop(line);
    assert_eq!(fake.calls(), "free, release");
}

#[test]
fn after_a_queued_store_drop_drains_then_frees_then_releases() {
    let fake = Fake::failing("");
    built(&fake).store(&OWN, Slot::ALL[0], 1).unwrap();
    assert_eq!(fake.calls(), "store 1 at 0x1000, drain, free, release");
    built(&fake).lend(&OWN, Slot::ALL[0]).unwrap();
    assert_eq!(fake.calls(), "drain, free, release");
}

#[test]
fn with_no_store_queued_drop_does_not_drain() {
    let fake = Fake::failing("store");
    drop(built(&fake));
    assert_eq!(fake.calls(), "free, release");
    assert_eq!(built(&fake).store(&OWN, Slot::ALL[0], 1), Err(STATUS));
    assert_eq!(fake.calls(), "store 1 at 0x1000, free, release");
}

#[test]
fn a_failed_drain_leaks_the_page_and_the_context() {
    let fake = Fake::failing("drain");
    built(&fake).store(&OWN, Slot::ALL[0], 1).unwrap();
    assert_eq!((&*fake.calls(), handles_held()), ("store 1 at 0x1000, drain", 2));
}

on_every_backend! {
    fn a_stream_writes_its_slot_and_no_other(rig) {
        let (line, stream) = (Line::new(rig.device().clone()).unwrap(), rig.device().stream().unwrap());
        line.store(&stream, Slot::ALL[6], u64::MAX - 2).unwrap();
        stream.synchronize().unwrap();
        assert_eq!(Slot::ALL.map(|slot| line.load(slot)), [0, 0, 0, 0, 0, 0, u64::MAX - 2, 0]);
    }
}

on_every_pair! {
    fn a_line_works_in_its_own_context_whichever_is_bound(rig) {
        let [own, other] = rig.devices() else { unreachable!() };
        let _bound = other.bind().unwrap();
        let (line, stream) = (Line::new(own.clone()).unwrap(), own.stream().unwrap());
        let refused = line.store(&other.stream().unwrap(), Slot::ALL[0], 1);
        assert!(matches!(refused, Err(memra_core::Error::WrongDevice { .. })));
        line.store(&stream, Slot::ALL[0], 1).unwrap();
        let behind = stream.record().unwrap();
        drop(line);
        assert!(behind.is_complete().unwrap());
    }
}
