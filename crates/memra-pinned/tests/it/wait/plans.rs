//! Plans and the estimator, on a clock that only the test moves.

use std::cell::Cell;
use std::process::Command;
use std::time::Duration;

use memra_pinned::wait::{Clock, CompletionPort, Estimator, Method, Outcome, Plan};

const fn us(microseconds: u64) -> Duration {
    Duration::from_micros(microseconds)
}

/// A step of work and its clock. Each look costs a microsecond, and each sleep runs 60 over.
#[derive(Default)]
struct Step {
    ends: Duration,
    word_is_lost: bool,
    faults: bool,
    now: Cell<Duration>,
    slept: Cell<Duration>,
    queries: Cell<u32>,
    blocked: Cell<bool>,
}

impl Step {
    fn of(microseconds: u64) -> Self {
        Self { ends: us(microseconds), ..Self::default() }
    }

    fn run(&self, plan: Plan) -> Result<Outcome, &'static str> {
        plan.run(self, self)
    }

    fn ended(&self) -> bool {
        self.now.set(self.now.get() + us(1));
        self.now.get() >= self.ends
    }
}

impl Clock for Step {
    fn now(&self) -> Duration {
        self.now.get()
    }

    fn sleep(&self, duration: Duration) {
        self.now.set(self.now.get() + duration + us(60));
        self.slept.set(self.slept.get() + duration + us(60));
    }
}

impl CompletionPort for Step {
    type Error = &'static str;

    fn word_arrived(&self) -> bool {
        self.ended() && !self.word_is_lost && !self.faults
    }

    fn query(&self) -> Result<bool, Self::Error> {
        self.queries.set(self.queries.get() + 1);
        let ended = self.ended();
        if ended && self.faults { Err("fault") } else { Ok(ended) }
    }

    fn block(&self) -> Result<(), Self::Error> {
        self.blocked.set(true);
        self.now.set(self.ends);
        self.query().map(drop)
    }
}

const METHODS: [Method; 3] = [Method::Block, Method::Poll, Method::Watch];

#[test]
fn each_method_waits_in_its_own_way() {
    let seen = METHODS.map(|method| {
        let step = Step::of(300);
        assert!(matches!(step.run(Plan::new(method)), Ok(Outcome::Finished(at)) if at <= us(301)));
        (step.blocked.get(), step.queries.get())
    });
    assert_eq!(seen, [(true, 1), (false, 299), (false, 0)]);
}

#[test]
fn each_method_can_sleep_first_and_notices_oversleeping() {
    for method in METHODS {
        let plan = Plan::new(method).after_sleep(us(800));
        let (long, short, done) = (Step::of(1000), Step::of(500), Step::of(0));
        assert!(matches!(long.run(plan), Ok(Outcome::Finished(_))));
        assert_eq!(short.run(plan), Ok(Outcome::Overslept));
        assert!(matches!(done.run(plan), Ok(Outcome::Finished(_))));
        assert!((us(800)..=us(860)).contains(&long.slept.get()) && done.slept.get().is_zero());
        assert!(short.now() < us(700), "it looks between naps");
    }
}

#[test]
fn a_long_sleep_is_mostly_one_piece() {
    let step = Step::of(2_000_000);
    step.run(Plan::new(Method::Poll).after_sleep(us(1_999_900))).unwrap();
    assert!(step.queries.get() < 120 && step.now() < us(2_000_010));
}

#[test]
fn a_timeout_cuts_every_method_and_the_sleep_short() {
    for method in METHODS {
        for sleep in [Duration::ZERO, Duration::MAX] {
            let step = Step::of(9000);
            let plan = Plan::new(method).after_sleep(sleep).timeout(us(700));
            assert_eq!(step.run(plan), Ok(Outcome::TimedOut(us(700))));
            assert!(step.now() < us(800));
        }
    }
}

#[test]
fn a_fault_ends_every_method_with_its_error() {
    for method in METHODS {
        assert_eq!(Step { faults: true, ..Step::of(100) }.run(Plan::new(method)), Err("fault"));
    }
}

#[test]
fn a_lost_write_is_a_late_success_and_never_a_timeout() {
    let lost = || Step { word_is_lost: true, ..Step::of(100) };
    let watch = Plan::new(Method::Watch);
    assert_eq!(lost().run(watch), Ok(Outcome::Finished(us(501))));
    assert_eq!(lost().run(watch.timeout(us(200))), Ok(Outcome::Finished(us(201))));
}

#[test]
fn the_default_plan_naps_through_a_long_wait() {
    let step = Step::of(100_000);
    step.run(Plan::default()).unwrap();
    assert!(step.slept.get() > us(97_000) && step.now() < us(100_300));
}

fn estimated(estimator: &mut Estimator, microseconds: u64) -> (Outcome, Step) {
    let step = Step::of(microseconds);
    let outcome = step.run(Plan::new(Method::Watch).after_sleep(estimator.predict())).unwrap();
    estimator.observe(outcome);
    (outcome, step)
}

#[test]
fn the_first_wait_never_sleeps_and_later_ones_stop_short_of_the_shortest() {
    let mut estimator = Estimator::new();
    assert_eq!(estimator.predict(), Duration::ZERO);
    for waited in [5000, 4000, 6000] {
        estimator.observe(Outcome::Finished(us(waited)));
    }
    assert_eq!(estimator.predict(), us(3750));
    (0..16).for_each(|_| estimator.observe(Outcome::Finished(us(6000))));
    assert_eq!(estimator.predict(), us(5750));
    estimator.observe(Outcome::Finished(us(300)));
    assert_eq!(estimator.predict(), Duration::ZERO);
}

#[test]
fn oversleeping_backs_off_and_steady_steps_win_it_back() {
    let mut estimator = Estimator::new();
    estimated(&mut estimator, 5000);
    assert_eq!(estimated(&mut estimator, 2000).0, Outcome::Overslept);
    assert_eq!(estimated(&mut estimator, 2000).1.slept.get(), Duration::ZERO);
    assert!(estimator.predict() < us(1600));
    for _ in 0..40 {
        assert_ne!(estimated(&mut estimator, 2000).0, Outcome::Overslept);
    }
    assert!(estimator.predict() > us(1740));
}

#[test]
fn lost_writes_do_not_lengthen_the_predicted_sleep() {
    let mut estimator = Estimator::new();
    for _ in 0..400 {
        let step = Step { word_is_lost: true, ..Step::of(2000) };
        estimator.observe(step.run(Plan::default().after_sleep(estimator.predict())).unwrap());
        assert!(step.now() < us(2800), "a step of 2 ms was waited for until {:?}", step.now());
    }
}

#[test]
fn plans_and_the_estimator_build_without_std() {
    let (source, out) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/src/wait"), tempfile::tempdir().unwrap());
    let crate_root = out.path().join("bare.rs");
    let text = format!(
        "#![no_std] pub use plan::Outcome;\n\
         #[path = \"{source}/plan.rs\"] pub mod plan;\n\
         #[path = \"{source}/estimator.rs\"] pub mod estimator;"
    );
    std::fs::write(&crate_root, text).unwrap();
    let rustc = Command::new("rustc")
        .args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "--out-dir"])
        .args([out.path(), &crate_root])
        .output()
        .unwrap();
    assert!(rustc.status.success(), "{}", String::from_utf8_lossy(&rustc.stderr));
}
