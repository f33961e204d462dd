//! One question about a long document, asked cold and then with its state in each tier.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use memra_cache::Tier;
use memra_chat::{Message, Reply};

use crate::session::Session;

const DOCUMENT: &str = include_str!("../../../../../LICENSE-APACHE");
const QUESTION: &str = "In one sentence, what is this document?";

pub fn play(session: &mut Session) -> Result<()> {
    let document = DOCUMENT.split_whitespace().collect::<Vec<_>>().join(" ");
    let content = format!("{document}\n\n{QUESTION}");
    let prompt = session.text.encode(&[Message { role: "user", content }])?;
    eprintln!("Reading the Apache License ({} tokens) to answer: {QUESTION}", prompt.len());

    // The first pass loads kernels, which is no part of a cold prompt's cost.
    session.engine.generate(&prompt[..2], session.settings, 1, |_| Ok(()))?;
    let cold = ask(session, &prompt)?;
    if !session.json {
        writeln!(io::stdout(), "\n{}\n", session.text.decode(&cold.tokens)?)?;
        writeln!(io::stdout(), "start       cached tokens   first token  speed-up")?;
    }
    report(session, "cold", &prompt, &cold, &cold)?;

    let cache = session.engine.cache().clone();
    for tier in [Tier::Device, Tier::Host, Tier::Disk] {
        if tier == Tier::Host {
            cache.demote()?;
        } else if tier == Tier::Disk {
            cache.flush()?;
            cache.clear();
        }
        cache.settle()?;
        let warm = ask(session, &prompt)?;
        let (cached, from_tier) = (warm.restored.tokens(), warm.restored.tokens_from(tier));
        ensure!(
            cached > 0 && from_tier == cached,
            "{from_tier} of {cached} tokens came from {tier}"
        );
        ensure!(
            warm.first_logits == cold.first_logits && warm.tokens == cold.tokens,
            "the state from the {tier} tier gave other logits or another reply"
        );
        report(session, &tier.to_string(), &prompt, &warm, &cold)?;
    }
    eprintln!("\nEvery tier gave the cold run's reply, and its first logits bit for bit.");
    Ok(())
}

fn ask(session: &mut Session, prompt: &[u32]) -> Result<Reply> {
    session.engine.generate(prompt, session.settings, session.max_tokens, |_| Ok(()))
}

fn report(
    session: &Session,
    source: &str,
    prompt: &[u32],
    reply: &Reply,
    cold: &Reply,
) -> Result<()> {
    if session.json {
        return session.print_json(prompt, reply);
    }
    let (cached, ms) = (reply.restored.tokens(), reply.first_token.as_secs_f64() * 1e3);
    let gain = cold.first_token.div_duration_f64(reply.first_token);
    Ok(writeln!(io::stdout(), "{source:<10} {cached:>14} {ms:>10.1} ms {gain:>8.1}x")?)
}
