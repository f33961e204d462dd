//! Masks straight from llguidance.

use fastrand::Rng;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};
use memra_core::testing::on_every_backend;
use memra_sampler::{CpuSampler, Settings};

use crate::fixture::{Rows, Stand, request};

on_every_backend! {
    fn an_llguidance_mask_keeps_the_text_in_its_grammar(rig) {
        let tokenizer = ApproximateTokEnv::single_byte_env();
        let vocabulary = tokenizer.tok_trie().vocab_size();
        let factory = ParserFactory::new_simple(&tokenizer).unwrap();
        let grammar = TopLevelGrammar::from_regex("[A-F]{4}-[0-9]{5}");
        let mut matcher = Matcher::new(factory.create_parser(grammar));

        let mut rng = Rng::with_seed(5);
        let logits: Vec<f32> = (0..vocabulary).map(|_| 3.0 * rng.f32()).collect();
        let (mut request, mut cpu) =
            (request(Settings::new()), CpuSampler::new(vocabulary).unwrap());
        let mut stand = Stand::new(rig.device(), &Rows::new(&[&logits]), &[request.clone()]);
        for _ in 0..10 {
            let mask = matcher.compute_mask().unwrap();
            let rows = Rows::new(&[&logits]).masked(Some(mask.as_slice().to_vec()));
            stand.resident = rows.upload(&stand.stream);
            for (id, probability) in (0..).zip(stand.distributions()) {
                assert_eq!(probability > 0.0, mask.is_allowed(id));
            }
            let token = cpu.sample(rows.row(0), &mut request).unwrap();
            assert_eq!(stand.step(), [Ok(token)]);
            matcher.consume_token(token).unwrap();
        }
        let text: Vec<u8> = request.history().iter().map(|&token| token as u8).collect();
        assert!(text[..4].iter().all(|letter| (b'A'..=b'F').contains(letter)));
        assert!(text[4] == b'-' && text[5..].iter().all(u8::is_ascii_digit));
    }
}
