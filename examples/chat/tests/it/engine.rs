use std::path::Path;

use memra_cache::Tier;
use memra_chat::{Config, Engine, Options, Processor, Reply, Weights};
use memra_sampler::Settings;

use crate::model::Model;

fn open(weights: &Weights, processor: Processor, stages: usize, disk: Option<&Path>) -> Engine {
    let options = Options { processor, stages, context: 128, disk: disk.map(Into::into) };
    Engine::new(weights, &options).unwrap()
}

fn random_weights() -> Weights {
    Weights::random(Config::parse(include_str!("../../models/tiny.json")).unwrap())
}

fn weights_of(model: &Model) -> Weights {
    let folder = tempfile::tempdir().unwrap();
    model.write(folder.path());
    Weights::read(folder.path()).unwrap()
}

fn prompt(seed: u64, tokens: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..tokens).map(|_| random.u32(..512)).collect()
}

fn ask(engine: &mut Engine, prompt: &[u32]) -> Reply {
    engine.generate(prompt, Settings::new().temperature(0.0), 20, |_| Ok(())).unwrap()
}

fn check_against_plain_arithmetic(processor: Processor, tolerance: f32) {
    let model = Model::seeded(1);
    for stages in 1..=3 {
        let mut engine = open(&weights_of(&model), processor, stages, None);
        let mut check = |prompt: &[u32], cached: usize| {
            let reply = ask(&mut engine, prompt);
            assert_eq!(reply.restored.tokens(), cached);
            for (&bits, expected) in reply.first_logits.iter().zip(model.logits(prompt)) {
                let actual = f32::from_bits(bits);
                assert!((actual - expected).abs() < tolerance, "{actual} is not {expected}");
            }
            reply.tokens
        };
        // The second turn stands on state that was decoded, and the third parts from it.
        let first = prompt(1, 37);
        let second = [first.clone(), check(&first, 0), prompt(2, 24)].concat();
        check(&second, 48);
        check(&[&first[..20], &prompt(3, 30)].concat(), 16);
    }
}

fn check_every_tier(processor: Processor) {
    for (stages, tokens) in [(1, 65), (1, 80), (2, 70), (2, 80)] {
        let (folder, prompt) = (tempfile::tempdir().unwrap(), prompt(1, tokens));
        let mut engine = open(&random_weights(), processor, stages, Some(folder.path()));
        let cache = engine.cache().clone();
        let in_place = ask(&mut engine, &prompt);
        assert_eq!(in_place.restored.tokens(), 0);
        let mut check = |tier: Tier| {
            cache.settle().unwrap();
            let reply = ask(&mut engine, &prompt);
            assert_eq!(reply.restored.tokens_from(tier), 64, "{tier}");
            assert_eq!(reply.first_logits, in_place.first_logits, "{tier}");
            assert_eq!(reply.tokens, in_place.tokens, "{tier}");
        };
        check(Tier::Device);
        cache.demote().unwrap();
        check(Tier::Host);
        cache.flush().unwrap();
        cache.clear();
        check(Tier::Disk);
    }
}

#[test]
fn logits_match_plain_arithmetic_in_any_number_of_stages() {
    check_against_plain_arithmetic(Processor::Cpu, 1e-4);
}

#[test]
fn every_tier_gives_the_logits_of_state_kept_in_place() {
    check_every_tier(Processor::Cpu);
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn gpu_logits_match_plain_arithmetic_in_any_number_of_stages() {
    check_against_plain_arithmetic(Processor::Cuda, 0.15);
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn gpu_tiers_give_the_logits_of_state_kept_in_place() {
    check_every_tier(Processor::Cuda);
}

#[test]
fn other_weights_miss_what_is_on_disk() {
    let folder = tempfile::tempdir().unwrap();
    let cached = [1, 2, 1].map(|seed| {
        let weights = weights_of(&Model::seeded(seed));
        let mut engine = open(&weights, Processor::Cpu, 1, Some(folder.path()));
        let reply = ask(&mut engine, &prompt(1, 40));
        engine.cache().flush().unwrap();
        reply.restored.tokens()
    });
    assert_eq!(cached, [0, 0, 32]);
}

#[test]
fn a_reply_stops_at_an_end_token_or_a_full_context() {
    let mut engine = open(&random_weights(), Processor::Cpu, 1, None);
    let reply = ask(&mut engine, &prompt(1, 125)).tokens;
    assert_eq!(reply.len(), 3);

    let ends = format!(r#"{{ "eos_token_id": [600, {}],"#, reply[0]);
    let config = Config::parse(&include_str!("../../models/tiny.json").replace('{', &ends));
    let mut engine = open(&Weights::random(config.unwrap()), Processor::Cpu, 1, None);
    assert_eq!(ask(&mut engine, &prompt(1, 125)).tokens, reply[..1]);
}

#[test]
fn a_bad_prompt_is_refused_and_the_engine_goes_on() {
    let mut engine = open(&random_weights(), Processor::Cpu, 2, None);
    for (prompt, why) in [(vec![], "at least one"), (vec![512], "beyond"), (vec![1; 128], "fills")]
    {
        let error = engine.generate(&prompt, Settings::new(), 1, |_| Ok(())).unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
    assert_eq!(ask(&mut engine, &[1]).tokens.len(), 20);
}

#[test]
fn a_model_that_would_run_wrongly_is_refused() {
    for (from, to, why) in [
        ("llama", "qwen2", "not llama"),
        ("{", r#"{ "rope_scaling": { "rope_type": "llama3" },"#, "RoPE scaling"),
        ("{", r#"{ "attention_bias": true,"#, "biases"),
        (r#"value_heads": 2"#, r#"value_heads": 0"#, "evenly"),
        (r#"layers": 3"#, r#"layers": 0"#, "sizes"),
    ] {
        let error = Config::parse(&include_str!("../../models/tiny.json").replace(from, to));
        assert!(error.unwrap_err().to_string().contains(why), "{why}");
    }
}
