//! Asking the engine and printing its replies.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use memra_cache::Tier;
use memra_chat::{Engine, Message, Reply, Text};
use memra_sampler::Settings;
use serde_json::{Map, json};

pub struct Session {
    pub engine: Engine,
    pub text: Text,
    pub settings: Settings,
    pub max_tokens: usize,
    pub json: bool,
}

impl Session {
    /// Answers each line of the input in one conversation. A line that fails is left out of it.
    pub fn chat(&mut self) -> Result<()> {
        let mut history = Vec::new();
        loop {
            if io::stdin().is_terminal() {
                eprint!("> ");
            }
            let mut line = String::new();
            if io::stdin().read_line(&mut line)? == 0 {
                return Ok(());
            }
            if !line.trim().is_empty()
                && let Err(error) = self.answer(&mut history, line.trim())
            {
                eprintln!("error: {error:#}");
            }
        }
    }

    /// Prints the reply to `question` as it is drawn, and adds both to `history`.
    pub fn answer(&mut self, history: &mut Vec<Message>, question: &str) -> Result<()> {
        let question = Message { role: "user", content: question.to_owned() };
        let prompt =
            self.text.encode(&[history.as_slice(), std::slice::from_ref(&question)].concat())?;
        let (mut out, mut printed) = (io::stdout(), 0);
        let reply = self.engine.generate(&prompt, self.settings, self.max_tokens, |tokens| {
            if self.json {
                return Ok(());
            }
            // A character that spans tokens is held back until it is whole.
            let text = self.text.decode(tokens)?;
            let new = text.trim_end_matches(char::REPLACEMENT_CHARACTER).get(printed..);
            printed += new.map_or(0, str::len);
            write!(out, "{}", new.unwrap_or_default())?;
            Ok(out.flush()?)
        })?;
        let content = self.text.decode(&reply.tokens)?;
        if self.json {
            self.print_json(&prompt, &reply)?;
        } else {
            writeln!(out, "{}", content.get(printed..).unwrap_or_default())?;
            let (cached, wait) = (reply.restored.tokens(), reply.first_token);
            eprintln!("[{cached} of {} tokens cached, first token in {wait:.1?}]", prompt.len());
        }
        history.extend([question, Message { role: "assistant", content }]);
        Ok(())
    }

    pub fn print_json(&self, prompt: &[u32], reply: &Reply) -> Result<()> {
        let from = |tier: &Tier| (tier.to_string(), reply.restored.tokens_from(*tier).into());
        let line = json!({
            "prompt_ids": prompt,
            "output_ids": reply.tokens,
            "text": self.text.decode(&reply.tokens)?,
            "cached_tokens": reply.restored.tokens(),
            "cached_from": Tier::ALL.iter().map(from).collect::<Map<_, _>>(),
            "first_token_ms": reply.first_token.as_secs_f64() * 1e3,
        });
        Ok(writeln!(io::stdout(), "{line}")?)
    }

    /// Leaves what is cached on the disk, for the next run.
    pub fn close(self) -> Result<()> {
        Ok(self.engine.cache().flush()?)
    }
}
