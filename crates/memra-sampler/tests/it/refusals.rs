//! Bad input gets a typed error before any work.

use memra_core::testing::on_every_backend;
use memra_core::{DType, Device, ErrorKind};
use memra_sampler::{
    Batch, CpuSampler, Error, MAX_VOCABULARY, Report, Request, Row, Sampler, Settings,
};
use memra_tensor::Root;

use crate::fixture::{INF, request, upload};

macro_rules! refused {
    ($result:expr, $error:pat) => {
        let error = $result.map(drop).unwrap_err();
        assert!(matches!(error, $error), "{error}");
        assert_eq!(error.kind(), ErrorKind::Invalid);
    };
}

#[test]
fn settings_out_of_range_are_refused_and_the_old_ones_stay() {
    let base = Settings::new();
    let mut kept = request(base.seed(1));
    for settings in [
        [f32::NAN, -1.0, -1e-40].map(|value| base.temperature(value)),
        [f32::NAN, 0.0, 1.01].map(|value| base.top_p(value)),
        [f32::NAN, -0.1, 1.01].map(|value| base.min_p(value)),
        [f32::NAN, 0.0, INF].map(|value| base.repetition_penalty(value)),
        [f32::NAN, -INF, INF].map(|value| base.frequency_penalty(value)),
        [f32::NAN, -INF, INF].map(|value| base.presence_penalty(value)),
    ]
    .concat()
    {
        refused!(Request::new(settings), Error::Setting { .. });
        refused!(kept.configure(settings), Error::Setting { .. });
    }
    assert_eq!(kept.settings(), base.seed(1));
    for value in [f32::NAN, INF] {
        refused!(kept.clone().with_bias([(0, value)]), Error::Setting { .. });
    }
}

#[test]
fn the_cpu_sampler_refuses_wrong_sizes() {
    for vocabulary in [0, MAX_VOCABULARY + 1, usize::MAX] {
        refused!(CpuSampler::new(vocabulary), Error::OutOfRange { .. });
    }
    let (mut sampler, mut plain) = (CpuSampler::new(33).unwrap(), request(Settings::new()));
    let row = [0.0f32; 33];
    refused!(
        sampler.sample(&row[..32], &mut plain),
        Error::Length { actual: 32, expected: 33, .. }
    );
    refused!(sampler.sample(&[0.0f32; 34], &mut plain), Error::Length { .. });
    refused!(sampler.sample(Row::masked(&row, &[!0]), &mut plain), Error::OutOfRange { .. });
    refused!(sampler.distribution(&row, &plain, &mut [0.0; 3]), Error::Length { .. });
    refused!(
        sampler.sample_with_logprobs(&row, &mut plain, Report::Raw(257)),
        Error::OutOfRange { .. }
    );
    refused!(sampler.verify(&[Row::from(&row)], &[1], &mut plain), Error::Length { .. });
    assert_eq!(plain.position(), 0);
    let biased = plain.with_bias([(33, 1.0)]).unwrap();
    refused!(sampler.peek(&row, &biased), Error::BiasOutsideVocabulary { token: 33, .. });
}

on_every_backend! {
    fn a_builder_refuses_sizes_past_its_limits(rig) {
        let (stream, base) = (rig.device().stream().unwrap(), Sampler::builder(8));
        for builder in [
            Sampler::builder(0),
            Sampler::builder(MAX_VOCABULARY + 1),
            base.slots(0),
            base.slots(usize::MAX),
            base.padded_to(7),
            base.max_history(usize::MAX),
            base.max_biases(usize::MAX),
            base.max_drafts(usize::MAX),
            base.max_logprobs(257),
            base.launch_shape(0, 8),
            base.launch_shape(1, 17),
        ] {
            refused!(builder.build(&stream), Error::OutOfRange { .. });
        }
    }

    fn a_bad_batch_is_refused_before_any_work(rig) {
        let (device, stream) = (rig.device(), rig.device().stream().unwrap());
        let mut sampler = Sampler::builder(40).slots(2).max_drafts(1).build(&stream).unwrap();
        let (memory, mut output) = (upload(&[0u8; 4096], &stream), upload(&[0u8; 4096], &stream));
        let view = |dtype, shape: &[usize]| memory.view(dtype, shape).unwrap();
        let logits = |shape: &[usize]| Batch::new(view(DType::F32, shape));
        let words = |shape: &[usize]| view(DType::I32, shape);

        refused!(
            sampler.sample(logits(&[40]), &device.stream().unwrap()),
            Error::WrongStream { .. }
        );
        let mut queue = |batch| sampler.queue(batch, &stream);
        let foreign = Root::alloc(&Device::separate_cpu(), 4096).unwrap();
        let foreign = |dtype| foreign.view(dtype, &[40]).unwrap();
        for batch in [Batch::new(foreign(DType::F32)), logits(&[40]).masks(foreign(DType::U32))] {
            refused!(queue(batch), Error::Device(memra_core::Error::WrongDevice { .. }));
        }
        refused!(queue(logits(&[2, 39])), Error::Length { .. });
        refused!(queue(logits(&[2, 41])), Error::Length { .. });
        refused!(queue(logits(&[3, 40])), Error::OutOfRange { .. });
        refused!(queue(logits(&[1, 1, 40])), Error::Layout { .. });
        refused!(queue(Batch::new(view(DType::F64, &[40]))), Error::DType { .. });
        refused!(
            queue(Batch::new(view(DType::F32, &[40, 2]).permute(&[1, 0]).unwrap())),
            Error::Layout { .. }
        );
        refused!(
            queue(Batch::new(view(DType::F32, &[2, 40]).flip(0).unwrap())),
            Error::Layout { .. }
        );
        refused!(queue(logits(&[2, 40]).masks(words(&[2, 1]))), Error::OutOfRange { .. });
        refused!(queue(logits(&[2, 40]).masks(words(&[1, 2]))), Error::Length { .. });
        refused!(queue(logits(&[3, 40]).drafts(words(&[1, 2]))), Error::OutOfRange { .. });
        refused!(queue(logits(&[3, 40]).drafts(words(&[2, 1]))), Error::Length { .. });
        refused!(queue(logits(&[40]).logprobs(Report::Raw(21))), Error::OutOfRange { .. });
        let short = output.view_mut(DType::F32, &[39]).unwrap();
        refused!(queue(logits(&[40]).distributions(short)), Error::Length { .. });
        // SAFETY: a null address is refused before it is read.
        let null = unsafe { Batch::from_raw(device, 0, DType::F32, [1, 40], 40) };
        refused!(queue(null), Error::Layout { .. });
        assert_eq!(sampler.rows_drawn().unwrap(), 0);
    }

    fn a_request_that_does_not_fit_is_refused(rig) {
        let stream = rig.device().stream().unwrap();
        let mut sampler = Sampler::builder(40).slots(2).max_biases(1).build(&stream).unwrap();
        let (plain, penalties) = (request(Settings::new()), Settings::new().presence_penalty(1.0));
        let biased =
            |ids: &[u32]| plain.clone().with_bias(ids.iter().map(|&id| (id, 1.0))).unwrap();
        refused!(sampler.load(2, &plain), Error::OutOfRange { .. });
        refused!(sampler.load(0, &request(penalties)), Error::NoHistory);
        refused!(sampler.configure(0, penalties), Error::NoHistory);
        refused!(sampler.load(0, &biased(&[1, 2])), Error::OutOfRange { .. });
        refused!(sampler.load(0, &biased(&[40])), Error::BiasOutsideVocabulary { .. });
        refused!(sampler.arrange(&[1, 1]), Error::RepeatedSlot { slot: 1 });
        refused!(sampler.arrange(&[2]), Error::OutOfRange { .. });
    }
}
