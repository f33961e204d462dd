//! What a sampler keeps between draws: requests, results and guards.

use fastrand::Rng;
use memra_core::testing::{Rig, on_every_backend};
use memra_core::{DType, ErrorKind};
use memra_pinned::wait::Executor;
use memra_sampler::{Batch, CpuSampler, Error, RowError, Sampler, Settings};

use crate::fixture::{Rows, Stand, reference_distribution, request, row_error};
use crate::random;

const PENALTIES: Settings =
    Settings::new().repetition_penalty(1.1).frequency_penalty(0.01).presence_penalty(0.3);

fn ramp(vocabulary: usize) -> Rows {
    Rows::new(&[(0..vocabulary).map(|id| (id % 7) as f32 - 3.0).collect::<Vec<_>>()])
}

on_every_backend! {
    // The reference counts the whole window afresh for every row.
    fn counts_stay_right_through_pushes_rollbacks_and_changes_of_window_and_bias(rig) {
        let (rng, rows) = (&mut Rng::with_seed(8), ramp(600));
        let mut model = request(PENALTIES);
        let mut stand = Stand::built(
            rows.builder().max_history(1 << 15),
            rig.device(),
            &rows,
            &[model.clone()],
        );
        let (mut cpu, mut on_cpu) = (CpuSampler::new(600).unwrap(), vec![0.0; 600]);
        for _ in 0..300 {
            let size = [0, 1, 2, 9, 1100][rng.usize(..5)];
            match rng.u8(..10) {
                0 | 1 => {
                    let tokens = random::tokens(rng, 600, size);
                    model.push(&tokens);
                    stand.sampler.push(0, &tokens).unwrap();
                }
                2 | 3 => {
                    model.roll_back(size);
                    stand.sampler.roll_back(0, size).unwrap();
                }
                4 | 5 => {
                    let settings = if rng.u8(..3) == 0 { Settings::new() } else { PENALTIES };
                    model.configure(settings.penalty_window(size)).unwrap();
                    stand.sampler.configure(0, model.settings()).unwrap();
                }
                6 => {
                    model = random::any_request(rng, 600);
                    stand.sampler.load(0, &model).unwrap();
                }
                7 => {
                    let bias: Vec<_> = (0..size).map(|_| (rng.u32(..600), rng.f32())).collect();
                    model.set_bias(bias.clone()).unwrap();
                    stand.sampler.set_bias(0, bias).unwrap();
                }
                _ => {}
            }
            let expected = reference_distribution(&rows, 0, &model);
            cpu.distribution(rows.row(0), &model, &mut on_cpu).unwrap();
            assert!(on_cpu == expected && stand.distributions() == expected);
            assert_eq!(stand.step(), [row_error(cpu.sample(rows.row(0), &mut model))]);
        }
        stand.sampler.check_guards().unwrap();
    }

    fn a_full_history_fails_only_penalised_draws_and_a_rollback_recovers(rig) {
        let (rows, mut model) = (ramp(50), request(PENALTIES).with_history(&[1, 2, 3], 0));
        let mut stand =
            Stand::built(rows.builder().max_history(3), rig.device(), &rows, &[model.clone()]);
        let mut cpu = CpuSampler::new(50).unwrap();
        assert_eq!(stand.step(), [row_error(cpu.sample(rows.row(0), &mut model))]);
        assert_eq!(stand.step(), [Err(RowError::HistoryFull)]);
        for (settings, back) in [(Settings::new(), 0), (PENALTIES, 3)] {
            model.configure(settings).unwrap();
            model.roll_back(back);
            stand.sampler.configure(0, settings).unwrap();
            stand.sampler.roll_back(0, back).unwrap();
            assert_eq!(stand.distributions(), reference_distribution(&rows, 0, &model));
            assert_eq!(stand.step(), [row_error(cpu.sample(rows.row(0), &mut model))]);
        }
        stand.sampler.check_guards().unwrap();
    }

    fn many_tickets_can_be_held_dropped_polled_and_awaited(rig) {
        let (rows, mut model) = (ramp(900), request(PENALTIES));
        let Stand { stream, mut sampler, resident, .. } =
            Stand::new(rig.device(), &rows, &[model.clone()]);
        let tickets: Vec<_> =
            (0..12).map(|_| sampler.sample(resident.batch(), &stream).unwrap()).collect();
        drop((sampler, resident));
        let mut cpu = CpuSampler::new(900).unwrap();
        for (step, mut ticket) in tickets.into_iter().enumerate() {
            let expected = row_error(cpu.sample(rows.row(0), &mut model));
            let draws = match step % 4 {
                0 => continue,
                1 => ticket.wait(),
                2 => std::iter::repeat_with(|| ticket.poll()).flatten().next().unwrap(),
                _ => {
                    let mut executor = Executor::new();
                    executor.spawn(ticket);
                    executor.next().unwrap()
                }
            };
            assert!(draws.unwrap().tokens().eq([expected]));
        }
    }

    fn rows_are_counted_and_an_empty_batch_draws_none(rig) {
        let mut stand = Stand::new(rig.device(), &ramp(40), &[request(Settings::new())]);
        assert!(stand.sampler.read().unwrap().wait().unwrap().is_empty());
        (0..3).for_each(|_| assert_eq!(stand.step().len(), 1));
        let none = Batch::new(stand.resident.logits().narrow(0, 0, 0).unwrap());
        assert!(stand.sampler.sample(none, &stand.stream).unwrap().wait().unwrap().is_empty());
        assert_eq!(stand.sampler.rows_drawn().unwrap(), 3);
    }

    fn a_write_beside_a_buffer_is_noticed(rig) {
        for (offset, expected) in [(-1, "before"), (4, "after")] {
            let stream = rig.device().stream().unwrap();
            let sampler = Sampler::builder(40).build(&stream).unwrap();
            sampler.check_guards().unwrap();
            // SAFETY: the byte is a guard's, inside the sampler's allocation.
            unsafe { stream.fill(sampler.tokens().address().wrapping_add_signed(offset), 0, 1) }
                .unwrap();
            let error = sampler.check_guards().unwrap_err();
            assert!(
                matches!(error, Error::GuardOverwritten { side, buffer: "tokens" } if side == expected)
            );
            assert_eq!(error.kind(), ErrorKind::Corrupt);
        }
    }
}

#[test]
fn a_failed_upload_leaves_the_old_request_or_none_and_can_be_tried_again() {
    let (rng, rows) = (&mut Rng::with_seed(6), ramp(600));
    let (first, second) = (random::tokens(rng, 600, 700), random::tokens(rng, 600, 1200));
    let old = request(PENALTIES).with_history(&first, 30).with_bias([(4, 2.0)]).unwrap();
    let new = request(PENALTIES)
        .with_history(&second, 9)
        .with_bias((0..300).map(|id| (id, 0.5)))
        .unwrap();
    let mut longer = old.clone();
    longer.push(&second);
    let [old_row, new_row, longer_row] =
        [&old, &new, &longer].map(|r| reference_distribution(&rows, 0, r));
    for skip in 0..7 {
        let rig = Rig::simulated(skip);
        let mut stand = Stand::new(rig.device(), &rows, std::slice::from_ref(&old));
        rig.simulator().unwrap().fail_call(skip % 3);
        stand.sampler.push(0, &second).unwrap_err();
        assert_eq!(stand.distributions(), old_row);
        stand.sampler.push(0, &second).unwrap();
        assert_eq!(stand.distributions(), longer_row);

        rig.simulator().unwrap().fail_call(skip);
        stand.sampler.load(0, &new).unwrap_err();
        match skip {
            0 => assert_eq!(stand.distributions(), longer_row),
            _ => assert_eq!(stand.step(), [Err(RowError::EmptySlot)]),
        }
        stand.sampler.load(0, &new).unwrap();
        assert_eq!(stand.distributions(), new_row);
    }
}

#[test]
fn a_failed_change_of_bias_leaves_the_old_one() {
    let (rows, mut model) = (ramp(600), request(PENALTIES).with_bias([(4, 2.0)]).unwrap());
    let bias = || (0..600).map(|id| (id, id as f32 / 100.0));
    let rig = Rig::simulated(0);
    let mut stand = Stand::new(rig.device(), &rows, &[model.clone()]);
    for skip in 0..3 {
        rig.simulator().unwrap().fail_call(skip);
        stand.sampler.set_bias(0, bias()).unwrap_err();
        assert_eq!(stand.distributions(), reference_distribution(&rows, 0, &model));
    }
    stand.sampler.set_bias(0, bias()).unwrap();
    model.set_bias(bias()).unwrap();
    assert_eq!(stand.distributions(), reference_distribution(&rows, 0, &model));
}

#[test]
fn half_an_order_is_never_used() {
    let (rig, rows) = (Rig::simulated(0), ramp(9));
    let mut stand = Stand::built(rows.builder().slots(600), rig.device(), &rows, &[]);
    stand.sampler.load(599, &request(Settings::new().temperature(0.0))).unwrap();
    rig.simulator().unwrap().fail_call(1);
    stand.sampler.arrange(&[599]).unwrap_err();
    assert!(matches!(
        stand.sampler.queue(stand.resident.batch(), &stand.stream),
        Err(Error::Unarranged)
    ));
    stand.sampler.arrange(&[599]).unwrap();
    assert_eq!(stand.step(), [Ok(6)]);
}

#[test]
fn overwriting_the_logits_waits_for_the_draw_that_reads_them() {
    for rig in Rig::simulations() {
        let mut stand =
            Stand::new(rig.device(), &ramp(4), &[request(Settings::new().temperature(0.0))]);
        let mut logits = crate::fixture::upload(&[0.0f32, 0.0, 1.0, 0.0], &stand.stream);
        stand
            .sampler
            .queue(Batch::new(logits.view(DType::F32, &[4]).unwrap()), &stand.stream)
            .unwrap();
        let other = rig.device().stream().unwrap();
        logits.view_mut(DType::F32, &[4]).unwrap().upload(&[f32::NAN; 4], &other).unwrap();
        assert!(stand.sampler.read().unwrap().wait().unwrap().tokens().eq([Ok(2)]));
    }
}

#[test]
fn a_lost_device_ends_the_wait_with_its_error() {
    let rig = Rig::simulated(0);
    let mut stand = Stand::new(rig.device(), &ramp(9), &[request(Settings::new())]);
    let ticket = stand.sampler.sample(stand.resident.batch(), &stand.stream).unwrap();
    rig.simulator().unwrap().lose(rig.device());
    assert_eq!(ticket.wait().unwrap_err().kind(), ErrorKind::DeviceLost);
}
