//! When run-time probes are due. It holds no device and no clock.

/// Probes cycle through these sizes, each cut to what a slot holds.
pub(crate) const SIZES: [usize; 4] = [4 << 10, 64 << 10, 1 << 20, 64 << 20];
const LARGE_FROM: usize = 1 << 20;

/// What the engine is doing when it offers time for a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activity {
    /// It is between two steps, so only a probe under 1 MiB may run.
    Busy,
    /// Nothing is waiting, so any probe may run.
    Idle,
}

#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    every: u64,
    /// How many whole periods had passed when a probe last fell due.
    periods: u64,
    turn: usize,
    /// The largest probe that is waiting for idle time. The cycle goes on without it.
    parked: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Nothing,
    Defer,
    Run(usize),
}

impl Schedule {
    pub(crate) fn new(every: u64) -> Self {
        Self { every, periods: 0, turn: 0, parked: None }
    }

    /// What to do now, with `room` bytes in a free slot, if there is one.
    pub(crate) fn decide(&mut self, copies: u64, room: Option<usize>, now: Activity) -> Decision {
        let periods = copies.checked_div(self.every).unwrap_or(0);
        let due = periods > self.periods;
        let can_catch_up = self.parked.is_some() && now == Activity::Idle;
        if !due && !can_catch_up {
            return Decision::Nothing;
        }
        let Some(room) = room else { return Decision::Defer };
        let mut size = 0;
        if due {
            size = SIZES[self.turn].min(room);
            (self.periods, self.turn) = (periods, (self.turn + 1) % SIZES.len());
        }
        match now {
            Activity::Idle => Decision::Run(size.max(self.parked.take().unwrap_or(0)).min(room)),
            Activity::Busy if size < LARGE_FROM => Decision::Run(size),
            Activity::Busy => {
                self.parked = self.parked.max(Some(size));
                Decision::Defer
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Activity::{Busy, Idle};
    use super::Decision::{Defer, Nothing, Run};
    use super::*;

    const ROOM: Option<usize> = Some(8 << 20);

    #[test]
    fn large_probes_wait_for_idle_time_and_missed_ones_collapse() {
        let mut schedule = Schedule::new(10);
        for (copies, room, now, expected) in [
            (9, ROOM, Idle, Nothing),
            (10, None, Idle, Defer),
            (10, ROOM, Busy, Run(4 << 10)),
            (75, ROOM, Busy, Run(64 << 10)),
            (79, ROOM, Idle, Nothing),
            (80, ROOM, Busy, Defer),
            (81, ROOM, Busy, Nothing),
            (90, ROOM, Busy, Defer),
            (100, ROOM, Busy, Run(4 << 10)),
            (101, ROOM, Idle, Run(8 << 20)),
            (102, ROOM, Idle, Nothing),
        ] {
            assert_eq!(schedule.decide(copies, room, now), expected, "at {copies} copies");
        }
        assert_eq!(Schedule::new(0).decide(u64::MAX, ROOM, Idle), Nothing);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(5),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// The model keeps every size that is owed in a list.
        #[test]
        fn every_due_probe_is_run_or_covered_by_a_larger_one(
            offers in prop::collection::vec((0u64..25, any::<bool>()), 0..60),
        ) {
            let (mut schedule, mut sizes) = (Schedule::new(10), SIZES.into_iter().cycle());
            let (mut copies, mut owed) = (0, Vec::new());
            for (more, idle) in offers {
                let fell_due = (copies + more) / 10 > copies / 10;
                copies += more;
                owed.extend(fell_due.then(|| sizes.next()).flatten());
                let expected = match owed.last() {
                    Some(_) if idle => Run(owed.drain(..).max().unwrap()),
                    Some(&size) if size < LARGE_FROM => Run(owed.pop().unwrap()),
                    _ if fell_due => Defer,
                    _ => Nothing,
                };
                let now = if idle { Idle } else { Busy };
                prop_assert_eq!(schedule.decide(copies, Some(usize::MAX), now), expected);
            }
        }
    }
}
