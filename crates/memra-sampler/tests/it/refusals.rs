//! Bad input gets a typed error before any work.

use memra_core::testing::on_every_backend;
use memra_core::{DType, Device, ErrorKind};
use memra_sampler::{
    Batch, CpuSampler, Drafts, Error, MAX_VOCABULARY, Report, Request, Row, Sampler, Scorer,
    Scoring, Settings,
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
fn a_bad_value_is_refused_by_name() {
    let (base, plain) = (Settings::new(), || request(Settings::new()));
    let mut cpu = CpuSampler::new(2).unwrap();
    let mut drawn = |request: Result<Request, Error>| cpu.peek(&[0.0f32; 2], &request?);
    for (name, request) in [
        ("top-n-sigma", Request::new(base.top_n_sigma(-1.0))),
        ("top-n-sigma", Request::new(base.top_n_sigma(INF))),
        ("typical-p", Request::new(base.typical_p(1.5))),
        ("typical-p", Request::new(base.typical_p(f32::NAN))),
        ("XTC probability", Request::new(base.xtc_probability(-0.1))),
        ("XTC threshold", Request::new(base.xtc_threshold(1.1))),
        ("DRY multiplier", Request::new(base.dry_multiplier(-0.8))),
        ("DRY base", Request::new(base.dry_base(0.9))),
        ("DRY allowed length", Request::new(base.dry_allowed_length(1025))),
        ("log-probabilities", Request::new(base.logprobs(Some(Report::Raw(257))))),
        ("banned sequence's length", plain().with_banned_sequences([[0; 0]])),
        ("banned sequence's length", plain().with_banned_sequences([[0; 257]])),
        ("sequence breaker's length", plain().with_dry_breakers([[0; 0]])),
        ("banned sequence's last token", plain().with_banned_sequences([[0, 2]])),
        ("stop token", plain().with_stop_tokens([2])),
    ] {
        let error = drawn(request).unwrap_err();
        assert!(error.to_string().contains(name) && error.kind() == ErrorKind::Invalid, "{error}");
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
    let (rows, one) = ([Row::from(&row); 2], Drafts::new(&[1]));
    for drafts in [one.tree(&[]), one.probabilities(&row[1..])] {
        refused!(sampler.verify_drafts(&rows, drafts, &mut plain), Error::Length { .. });
    }
    refused!(sampler.kept(&row, &plain, &mut [0]), Error::Length { .. });
    refused!(sampler.score(&row, &[1], 0.0), Error::Setting { .. });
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
            base.max_sequence_tokens(usize::MAX),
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
        let mut kept = upload(&[0u32], &stream);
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
        let verification = || logits(&[2, 40]).drafts(words(&[1, 1]));
        refused!(queue(verification().tree(words(&[1, 2]))), Error::Length { .. });
        refused!(queue(logits(&[2, 40]).tree(words(&[2, 1]))), Error::Length { .. });
        refused!(queue(verification().draft_probabilities(words(&[40]))), Error::DType { .. });
        for shape in [[2, 40], [1, 39]] {
            let probabilities = view(DType::F32, &shape);
            let batch = verification().draft_probabilities(probabilities);
            refused!(queue(batch), Error::Length { .. });
        }
        let one_word = kept.view_mut(DType::U32, &[1]).unwrap();
        refused!(queue(logits(&[40]).kept(one_word)), Error::Length { .. });
        let short = output.view_mut(DType::F32, &[39]).unwrap();
        refused!(queue(logits(&[40]).distributions(short)), Error::Length { .. });
        // SAFETY: a null address is refused before it is read.
        let null = unsafe { Batch::from_raw(device, 0, DType::F32, [1, 40], 40) };
        refused!(queue(null), Error::Layout { .. });
        assert_eq!(sampler.rows_drawn().unwrap(), 0);
    }

    fn a_bad_scoring_is_refused_before_any_work(rig) {
        let (stream, base) = (rig.device().stream().unwrap(), Scorer::builder(40));
        for builder in [base.max_rows(0), base.max_tokens(257), base.padded_to(39)] {
            refused!(builder.build(&stream), Error::OutOfRange { .. });
        }
        let mut scorer = base.max_rows(2).build(&stream).unwrap();
        let memory = upload(&[0u8; 4096], &stream);
        let scoring = |logits: &[usize], dtype, tokens: &[usize]| {
            let logits = memory.view(DType::F32, logits).unwrap();
            Scoring::new(logits, memory.view(dtype, tokens).unwrap())
        };
        let good = || scoring(&[2, 40], DType::I32, &[2]);
        let other = rig.device().stream().unwrap();
        refused!(scorer.score(good(), &other), Error::WrongStream { .. });
        let mut score = |scoring| scorer.score(scoring, &stream);
        refused!(score(scoring(&[3, 40], DType::I32, &[3])), Error::OutOfRange { .. });
        refused!(score(scoring(&[2, 39], DType::I32, &[2])), Error::Length { .. });
        refused!(score(scoring(&[2, 40], DType::I32, &[1])), Error::Length { .. });
        refused!(score(scoring(&[2, 40], DType::I32, &[2, 2])), Error::OutOfRange { .. });
        refused!(score(scoring(&[2, 40], DType::F32, &[2])), Error::DType { .. });
        refused!(score(good().top(21)), Error::OutOfRange { .. });
        refused!(score(good().temperature(f32::NAN)), Error::Setting { .. });
        assert!(scorer.read().unwrap().wait().unwrap().is_empty());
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
        refused!(sampler.set_bias(0, [(1, 1.0), (2, 1.0)]), Error::OutOfRange { .. });
        refused!(sampler.set_bias(0, [(40, 1.0)]), Error::BiasOutsideVocabulary { .. });
        refused!(sampler.set_bias(0, [(1, f32::NAN)]), Error::Setting { .. });
        refused!(sampler.configure(0, Settings::new().dry_multiplier(1.0)), Error::NoDry);
        let report = Settings::new().logprobs(Some(Report::Raw(21)));
        refused!(sampler.configure(0, report), Error::OutOfRange { .. });
        let banning = plain.clone().with_banned_sequences([[1, 2]]).unwrap();
        refused!(sampler.load(0, &banning), Error::NoHistory);
        let breaking = plain.clone().with_dry_breakers((0..257).map(|id| [id])).unwrap();
        refused!(sampler.load(0, &breaking), Error::OutOfRange { .. });
        refused!(sampler.arrange(&[1, 1]), Error::RepeatedSlot { slot: 1 });
        refused!(sampler.arrange(&[2]), Error::OutOfRange { .. });
    }
}
