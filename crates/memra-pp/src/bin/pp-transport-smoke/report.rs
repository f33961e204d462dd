use anyhow::Result;
use memra_pp::{Census, Error};
use serde_json::{Value, json};

/// Prints each check as it ends, or gathers them all into one JSON object.
pub(crate) struct Report {
    census: Option<Value>,
    checks: Vec<Value>,
    failures: usize,
    hung: bool,
}

/// What a check that passed has to say.
pub(crate) struct Finding {
    pub(crate) text: String,
    pub(crate) figures: Value,
}

impl Report {
    pub(crate) fn new(census: &Census, as_json: bool) -> Self {
        if !as_json {
            println!("{census}");
        }
        let devices = census.devices().iter().zip(census.names());
        let devices: Vec<Value> = devices
            .map(|(device, name)| json!({"id": device.id().to_string(), "name": name}))
            .collect();
        let census =
            as_json.then(|| json!({"devices": devices, "peer_access": census.peer_access()}));
        Self { census, checks: Vec::new(), failures: 0, hung: false }
    }

    /// Runs a check, unless an earlier one has timed out: later work would wait behind it for ever.
    pub(crate) fn add(
        &mut self,
        boundary: usize,
        check: &str,
        run: impl FnOnce() -> Result<Finding>,
    ) {
        if self.hung {
            return;
        }
        let outcome = run();
        let error = outcome.as_ref().err().and_then(anyhow::Error::downcast_ref);
        self.hung = matches!(error, Some(Error::Timeout { .. }));
        let passed = outcome.is_ok();
        let Finding { text, mut figures } = outcome.unwrap_or_else(|error| Finding {
            text: format!("FAILED: {error:#}"),
            figures: json!({"error": format!("{error:#}")}),
        });
        self.failures += usize::from(!passed);
        if self.census.is_none() {
            println!("stage {boundary} to {}, {check}: {text}", boundary + 1);
        }
        figures["boundary"] = boundary.into();
        figures["check"] = check.into();
        figures["passed"] = passed.into();
        self.checks.push(figures);
    }

    /// Returns the number of failures.
    pub(crate) fn finish(self) -> usize {
        if let Some(mut whole) = self.census {
            whole["checks"] = self.checks.into();
            whole["failures"] = self.failures.into();
            println!("{whole}");
        }
        self.failures
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failed_checks_are_counted() {
        let mut report = Report::new(&Census::of([]).unwrap(), true);
        report.add(0, "good", || Ok(Finding { text: String::new(), figures: json!({}) }));
        report.add(0, "bad", || Err(anyhow::anyhow!("wrong")));
        assert_eq!(report.finish(), 1);
    }
}
