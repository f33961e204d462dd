//! Sampling rows in host memory, with no device.

mod editor;
mod engine;
mod filters;
mod loops;
mod path;
mod propose;
mod reference;
mod rejection;
mod select;
mod survey;
mod verify;

use std::fmt;

pub(crate) use editor::Editor;
pub(crate) use engine::{Engine, Kept};
pub use path::CpuPath;
pub(crate) use rejection::{Decision, sample_by_rejection};
pub use verify::Verified;

use crate::arithmetic::{Key, Random};
use crate::error::{check_length, check_range};
use crate::logprobs::Normaliser;
use crate::rules::Rules;
use crate::{
    Error, Logprobs, MAX_LOGPROBS, MAX_VOCABULARY, Report, Request, Result, Row, RowError, Score,
    Settings, score,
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
    /// Room for rejection sampling.
    residual: Vec<f32>,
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
            residual: vec![0.0; vocabulary],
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
        report.check(MAX_LOGPROBS)?;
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

    /// Like [`sample`](Self::sample), with the report that the request's
    /// [settings](Settings::logprobs) ask for.
    pub fn sample_and_report<'a>(
        &mut self,
        row: impl Into<Row<'a>>,
        request: &mut Request,
    ) -> Result<(u32, Option<Logprobs<'_>>)> {
        let Some(report) = request.rules.report() else {
            return Ok((self.sample(row, request)?, None));
        };
        let (token, logprobs) = self.sample_with_logprobs(row, request, report)?;
        Ok((token, Some(logprobs)))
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

    /// Writes the set of tokens that the filters keep for the next draw, in the form of a
    /// [mask](Row::masked) with a word for each 32 tokens.
    pub fn kept<'a>(
        &mut self,
        row: impl Into<Row<'a>>,
        request: &Request,
        words: &mut [u32],
    ) -> Result<()> {
        let row = row.into();
        self.check(row, request)?;
        check_length("a kept set's length in words", words.len(), self.vocabulary.div_ceil(32))?;
        let kept = self.describe(row, Some(request), 0, None)?;
        kept.write_bits(process(&mut self.editor, row, request), words);
        Ok(())
    }

    /// The log-probability and rank of each of `tokens`, under the row's softmax at a temperature
    /// above 0. They are what a [`Scorer`](crate::Scorer) gives, bit for bit.
    ///
    /// ```
    /// let mut sampler = memra_sampler::CpuSampler::new(3)?;
    /// let score = sampler.score(&[1.0f32, f32::NEG_INFINITY, 1.0], &[2], 1.0)?.next().unwrap();
    /// assert_eq!((score.logprob, score.rank), (0.5f32.ln(), 2));
    /// # Ok::<(), memra_sampler::Error>(())
    /// ```
    pub fn score<'a>(
        &'a mut self,
        row: impl Into<Row<'a>>,
        tokens: &'a [u32],
        temperature: f32,
    ) -> Result<impl ExactSizeIterator<Item = Score>> {
        let (row, rules) = (row.into(), score::rules(temperature)?);
        row.check(self.vocabulary)?;
        let logits = self.editor.unedited(row);
        let kept = match self.path {
            CpuPath::Scalar => reference::describe(logits, &rules, 0, &mut self.leaders, None)?,
            _ => self.engine.describe(logits, &rules, 0)?.0,
        };
        Ok(tokens.iter().map(move |&token| Score::of(token, logits, kept.normaliser)))
    }

    fn check(&self, row: Row<'_>, request: &Request) -> Result<()> {
        row.check(self.vocabulary)?;
        request.check_tokens(self.vocabulary)
    }

    /// The rules and the random words of a request's next draw.
    fn next_draw(&self, request: &Request) -> (Rules, Random) {
        let random = Random::new(request.rules.seed, request.position());
        (request.rules.for_vocabulary(self.vocabulary).for_draw(random), random)
    }

    fn draw(&mut self, row: Row<'_>, request: &Request) -> Result<Key> {
        self.check(row, request)?;
        let (rules, random) = self.next_draw(request);
        if self.path == CpuPath::Scalar {
            return Ok(reference::draw(&reference::process(row, request), &rules, random)?);
        }
        Ok(self.engine.draw(process(&mut self.editor, row, request), &rules, random)?)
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
        let (rules, _) = self.next_draw(request);
        self.leaders.clear();
        if self.path == CpuPath::Scalar {
            let logits = reference::process(row, request);
            return reference::describe(&logits, &rules, top_n, &mut self.leaders, probabilities);
        }
        let logits = process(&mut self.editor, row, request);
        let (kept, leaders) = self.engine.describe(logits, &rules, top_n)?;
        self.leaders.extend(leaders);
        if let Some(probabilities) = probabilities {
            self.engine.distribution(logits, kept, probabilities);
        }
        Ok(kept)
    }
}

fn process<'a>(editor: &'a mut Editor, row: Row<'a>, request: &Request) -> &'a [f32] {
    let counts = request.counts.iter().map(|(&id, &count)| (id, count));
    editor.process(row, &request.rules, request.edits(), counts)
}

impl fmt::Debug for CpuSampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CpuSampler")
            .field("vocabulary", &self.vocabulary)
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}
