//! The crate's own atomics, compiled again on loom and run in every interleaving.

#[path = "../../../src/wait/mailbox.rs"]
mod mailbox;
#[path = "../../../src/wait/word.rs"]
mod word;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, Ordering};
use loom::sync::{self, Arc};
use loom::thread;

#[test]
fn a_reached_word_makes_the_work_before_it_visible() {
    loom::model(|| {
        let shared = Arc::new((AtomicU64::new(u64::MAX), UnsafeCell::new(0)));
        let device = shared.clone();
        thread::spawn(move || {
            device.1.with_mut(|result| unsafe { *result = 42 });
            device.0.store(0, Ordering::Release);
        });
        if word::has_reached(&shared.0, 0) {
            assert_eq!(shared.1.with(|result| unsafe { *result }), 42);
        }
    });
}

#[test]
fn no_message_is_lost_to_a_receiver_falling_asleep() {
    loom::model(|| {
        let mailbox = Arc::new(mailbox::Mailbox::new());
        for message in [1, 2] {
            let mailbox = mailbox.clone();
            thread::spawn(move || mailbox.send(message));
        }
        let mut received = Vec::new();
        mailbox.receive(&mut received);
        while received.len() < 2 {
            mailbox.sleep(None);
            mailbox.receive(&mut received);
        }
        received.sort_unstable();
        assert_eq!(received, [1, 2]);
    });
}
