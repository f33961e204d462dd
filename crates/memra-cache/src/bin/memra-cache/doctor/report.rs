//! The doctor's findings, for a person and for a program.

use std::io::Write;

use anyhow::Result;
use serde_json::{Map, Value, json};

#[derive(Default)]
pub(super) struct Report {
    lines: Vec<(String, String)>,
    facts: Map<String, Value>,
    pub(super) problems: Vec<Problem>,
}

pub(super) struct Problem {
    /// A name that programs can match on.
    pub(super) id: &'static str,
    pub(super) what: String,
    pub(super) fix: String,
}

impl Report {
    pub(super) fn line(&mut self, topic: impl Into<String>, text: impl Into<String>) {
        self.lines.push((topic.into(), text.into()));
    }

    pub(super) fn facts(&mut self, key: &str, facts: Value) {
        self.facts.insert(key.to_owned(), facts);
    }

    pub(super) fn problem(
        &mut self,
        id: &'static str,
        what: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.problems.push(Problem { id, what: what.into(), fix: fix.into() });
    }

    pub(super) fn write_text(&self, out: &mut impl Write) -> Result<()> {
        for (topic, text) in &self.lines {
            writeln!(out, "{topic:<11} {text}")?;
        }
        writeln!(out)?;
        for Problem { what, fix, .. } in &self.problems {
            writeln!(out, "problem     {what}\n  fix       {fix}")?;
        }
        if self.problems.is_empty() {
            writeln!(out, "No problems found")?;
        }
        Ok(())
    }

    pub(super) fn write_json(mut self, out: &mut impl Write) -> Result<()> {
        let problem =
            |Problem { id, what, fix }: &_| json!({ "id": id, "problem": what, "fix": fix });
        self.facts("problems", self.problems.iter().map(problem).collect());
        Ok(writeln!(out, "{}", Value::Object(self.facts))?)
    }
}
