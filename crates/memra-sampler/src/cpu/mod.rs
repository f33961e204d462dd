//! Sampling rows in host memory, with no device.

mod engine;
mod loops;
mod path;
mod propose;
mod reference;
mod select;
mod survey;

use std::fmt;

pub(crate) use engine::{Editor, Engine, Kept};
pub use path::CpuPath;

use crate::arithmetic::{Key, Random};
use crate::error::{check_length, check_range};
use crate::logprobs::Normaliser;
use crate::settings::Rules;
use crate::{
    Error, Logprobs, MAX_LOGPROBS, MAX_VOCABULARY, Report, Request, Result, Row, RowError, Settings,
};

/// Draws tokens from rows in host memory, on the calling thread.
///
/// It holds only scratch space, so one sampler serves any number of requests. A call that fails
/// leaves its request as it was.
pub struct CpuSampler {
    vocabulary: usize,
    path: CpuPath,
    editor: Editor,
    engine: Engine,
    leaders: Vec<Key>,
    /// Stands in for the request when the raw logits are described.
    raw: Request,
}

/// The result of checking draft tokens against the target model's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verified {
    /// How many of the drafts plain decoding would have drawn, counting from the first.
    pub accepted: usize,
    /// The token that follows them.
    pub token: u32,
}

impl CpuSampler {
    /// A sampler for rows of `vocabulary` logits, on the fastest path that the processor has.
    pub fn new(vocabulary: usize) -> Result<Self> {
        Self::with_path(vocabulary, CpuPath::fastest())
    }

    /// A sampler on a given path.
    pub fn with_path(vocabulary: usize, path: CpuPath) -> Result<Self> {
        check_range("the vocabulary", vocabulary, 1, MAX_VOCABULARY)?;
        if !CpuPath::available().any(|available| available == path) {
            return Err(Error::PathUnavailable(path));
        }
        Ok(Self {
            vocabulary,
            path,
            editor: Editor::new(path, vocabulary),
            engine: Engine::new(path, vocabulary),
            leaders: Vec::with_capacity(MAX_LOGPROBS),
            raw: Request::new(Settings::new())?,
        })
    }

    /// Draws the request's next token, and moves the request past it.
    ///
    /// Only the request's history can allocate: see [`Request::reserve`].
    pub fn sample<'a>(&mut self, row: impl Into<Row<'a>>, request: &mut Request) -> Result<u32> {
        let token = self.peek(row, request)?;
        request.push(&[token]);
        Ok(token)
    }

    /// The token that [`sample`](Self::sample) would draw, with the request left where it is.
    pub fn peek<'a>(&mut self, row: impl Into<Row<'a>>, request: &Request) -> Result<u32> {
        Ok(self.draw(row.into(), request)?.id())
    }

    /// Like [`sample`](Self::sample), with log-probabilities.
    ///
    /// ```
    /// use memra_sampler::{CpuSampler, Report, Request, Settings};
    ///
    /// let mut request = Request::new(Settings::new().top_k(2))?;
    /// let mut sampler = CpuSampler::new(3)?;
    /// let row = [1.0f32, 0.0, 1.0];
    /// let (_, logprobs) = sampler.sample_with_logprobs(&row, &mut request, Report::Processed(3))?;
    /// assert_eq!(logprobs.top().collect::<Vec<_>>(), [(0, 0.5f32.ln()), (2, 0.5f32.ln())]);
    /// # Ok::<(), memra_sampler::Error>(())
    /// ```
    pub fn sample_with_logprobs<'a>(
        &mut self,
        row: impl Into<Row<'a>>,
        request: &mut Request,
        report: Report,
    ) -> Result<(u32, Logprobs<'_>)> {
        check_range("the number of log-probabilities", report.top_n(), 0, MAX_LOGPROBS)?;
        let row = row.into();
        let key = self.draw(row, request)?;
        let (kept, chosen) = if report.is_raw() {
            let kept = self.describe(Row { mask: None, ..row }, None, report.top_n(), None);
            (kept, row.logits.get(key.id() as usize))
        } else {
            (self.describe(row, Some(request), report.top_n(), None), key.logit())
        };
        request.push(&[key.id()]);
        let normaliser = kept.map_or(Normaliser::default(), |kept| kept.normaliser);
        Ok((key.id(), Logprobs { normaliser, chosen, leaders: &self.leaders }))
    }

    /// Writes the probability with which each token would be drawn next.
    pub fn distribution<'a>(
        &mut self,
        row: impl Into<Row<'a>>,
        request: &Request,
        probabilities: &mut [f32],
    ) -> Result<()> {
        let row = row.into();
        self.check(row, request)?;
        check_length("the distribution's length", probabilities.len(), self.vocabulary)?;
        self.describe(row, Some(request), 0, Some(probabilities))?;
        Ok(())
    }

    /// Checks draft tokens against the target model's rows, of which there is one more than there
    /// are drafts. Moves the request past the accepted drafts and the next token, which are
    /// exactly what [`sample`](Self::sample) would have drawn one at a time.
    pub fn verify(
        &mut self,
        rows: &[Row<'_>],
        drafts: &[u32],
        request: &mut Request,
    ) -> Result<Verified> {
        check_length("the number of rows", rows.len(), drafts.len() + 1)?;
        rows.iter().try_for_each(|&row| self.check(row, request))?;
        let mut accepted = 0;
        loop {
            let token = self.sample(rows[accepted], request).inspect_err(|_| {
                request.roll_back(accepted);
            })?;
            if drafts.get(accepted) != Some(&token) {
                return Ok(Verified { accepted, token });
            }
            accepted += 1;
        }
    }

    fn check(&self, row: Row<'_>, request: &Request) -> Result<()> {
        row.check(self.vocabulary)?;
        request.check_bias(self.vocabulary)
    }

    fn draw(&mut self, row: Row<'_>, request: &Request) -> Result<Key> {
        self.check(row, request)?;
        let rules = request.rules.for_vocabulary(self.vocabulary);
        let random = Random::new(rules.seed, request.position());
        if self.path == CpuPath::Scalar {
            return Ok(reference::draw(&reference::process(row, request), &rules, random)?);
        }
        Ok(self.engine.draw(process(&mut self.editor, row, request, &rules), &rules, random)?)
    }

    /// Fills `self.leaders`, and `probabilities` if given. Without a request, the row is raw.
    fn describe(
        &mut self,
        row: Row<'_>,
        request: Option<&Request>,
        top_n: usize,
        probabilities: Option<&mut [f32]>,
    ) -> Result<Kept, RowError> {
        let request = request.unwrap_or(&self.raw);
        let rules = request.rules.for_vocabulary(self.vocabulary);
        self.leaders.clear();
        if self.path == CpuPath::Scalar {
            let logits = reference::process(row, request);
            return reference::describe(&logits, &rules, top_n, &mut self.leaders, probabilities);
        }
        let logits = process(&mut self.editor, row, request, &rules);
        let (kept, leaders) = self.engine.describe(logits, &rules, top_n)?;
        self.leaders.extend(leaders);
        if let Some(probabilities) = probabilities {
            self.engine.distribution(logits, kept, probabilities);
        }
        Ok(kept)
    }
}

fn process<'a>(
    editor: &'a mut Editor,
    row: Row<'a>,
    request: &Request,
    rules: &Rules,
) -> &'a [f32] {
    let counts = request.counts.iter().map(|(&id, &count)| (id, count));
    editor.process(row, rules, &request.biases, counts)
}

impl fmt::Debug for CpuSampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CpuSampler")
            .field("vocabulary", &self.vocabulary)
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}
