//! Checked settings, in the form that the arithmetic and the kernels use. CUDA twin:
//! `kernels/sampler/slots.cuh`.

use std::f64::consts::LOG2_E;

use crate::arithmetic::{MAX_VOCABULARY, Random, XTC_WORD, halvings};
use crate::dry::{Dry, MAX_REPEAT};
use crate::error::{check_range, check_setting};
use crate::{Acceptance, Report, Result, Settings};

/// The bits of [`Rules::features`].
pub(crate) mod feature {
    pub(crate) const PENALTIES: u32 = 1;
    pub(crate) const DRY: u32 = 2;
    pub(crate) const SIGMA: u32 = 4;
    pub(crate) const TYPICAL: u32 = 8;
    pub(crate) const XTC: u32 = 16;
    pub(crate) const REJECTION: u32 = 32;
    pub(crate) const RAW_REPORT: u32 = 64;
    pub(crate) const PROCESSED_REPORT: u32 = 128;
    /// The filters that rule out proposals.
    pub(crate) const SHAPING: u32 = SIGMA | TYPICAL | XTC;
}

/// 2⁻¹⁰⁰: -inf must weigh nothing even at an infinite temperature.
const MIN_SCALE: f32 = 1.0 / (1u128 << 100) as f32;

/// Every `u64` but the seed is a share in units of 2⁻⁶⁴.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Rules {
    pub(crate) seed: u64,
    /// All ones is off.
    pub(crate) top_p: u64,
    pub(crate) scale: f32,
    /// 0 keeps all, and greedy is 1.
    pub(crate) top_k: u32,
    /// Min-p. Infinity is off.
    pub(crate) max_depth: f32,
    pub(crate) features: u32,
    pub(crate) repetition: f32,
    pub(crate) frequency: f32,
    pub(crate) presence: f32,
    pub(crate) window: u32,
    pub(crate) typical: u64,
    pub(crate) xtc_chance: u64,
    pub(crate) xtc_threshold: u64,
    pub(crate) sigmas: f32,
    pub(crate) min_tokens: u32,
    pub(crate) dry: Dry,
    /// Of the request's own report.
    pub(crate) top_n: u32,
}

impl Rules {
    /// The model's own distribution.
    pub(crate) const RAW: Self = Self {
        seed: 0,
        top_p: u64::MAX,
        scale: LOG2_E as f32,
        top_k: 0,
        max_depth: f32::INFINITY,
        features: 0,
        repetition: 1.0,
        frequency: 0.0,
        presence: 0.0,
        window: 0,
        typical: 0,
        xtc_chance: 0,
        xtc_threshold: 0,
        sigmas: 0.0,
        min_tokens: 0,
        dry: Dry::OFF,
        top_n: 0,
    };

    /// Refuses settings that are out of range.
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        check(settings)?;
        let mut rules = Self {
            seed: settings.get_seed(),
            repetition: settings.get_repetition_penalty(),
            frequency: settings.get_frequency_penalty(),
            presence: settings.get_presence_penalty(),
            window: saturate(settings.get_penalty_window()),
            min_tokens: saturate(settings.get_min_tokens()),
            dry: Dry::new(
                settings.get_dry_multiplier(),
                settings.get_dry_base(),
                settings.get_dry_allowed_length() as u32,
                saturate(settings.get_dry_window()),
            ),
            ..Self::RAW
        };
        let penalties = (rules.repetition, rules.frequency, rules.presence);
        rules.turn_on(feature::PENALTIES, rules.window > 0 && penalties != (1.0, 0.0, 0.0));
        rules.turn_on(feature::DRY, rules.dry.is_on());
        if let Some(report) = settings.get_logprobs() {
            rules.turn_on(report.feature(), true);
            rules.top_n = report.top_n() as u32;
        }
        if settings.get_temperature() == 0.0 {
            return Ok(Self { top_k: 1, ..rules });
        }
        rules.turn_on(feature::REJECTION, settings.get_acceptance() == Acceptance::Rejection);
        Ok(rules.with_filters(settings))
    }

    fn with_filters(mut self, settings: &Settings) -> Self {
        self.scale = scale(settings.get_temperature());
        self.top_k = settings.get_top_k().min(MAX_VOCABULARY) as u32;
        if settings.get_top_p() < 1.0 {
            self.top_p = shade_under(settings.get_top_p());
        }
        if settings.get_min_p() > 0.0 {
            self.max_depth = halvings(settings.get_min_p());
        }
        self.sigmas = settings.get_top_n_sigma();
        self.typical = share(settings.get_typical_p());
        self.xtc_chance = share(settings.get_xtc_probability());
        self.xtc_threshold = shade_under(settings.get_xtc_threshold());
        self.turn_on(feature::SIGMA, self.sigmas > 0.0);
        self.turn_on(feature::TYPICAL, settings.get_typical_p() < 1.0);
        self.turn_on(feature::XTC, self.xtc_chance > 0 && settings.get_xtc_threshold() <= 0.5);
        self
    }

    fn turn_on(&mut self, feature: u32, wanted: bool) {
        self.features |= if wanted { feature } else { 0 };
    }

    /// Turns off a top-k that keeps the whole vocabulary.
    pub(crate) fn for_vocabulary(self, vocabulary: usize) -> Self {
        Self { top_k: if self.top_k as usize >= vocabulary { 0 } else { self.top_k }, ..self }
    }

    /// Turns off XTC unless it applies to the draw that has these random words.
    pub(crate) fn for_draw(self, random: Random) -> Self {
        let skipped = if random.word(XTC_WORD) > self.xtc_chance { feature::XTC } else { 0 };
        Self { features: self.features & !skipped, ..self }
    }

    /// Whether any of these features is on.
    pub(crate) fn uses(&self, features: u32) -> bool {
        self.features & features != 0
    }

    pub(crate) fn top_p(&self) -> Option<u64> {
        (self.top_p != u64::MAX).then_some(self.top_p)
    }

    pub(crate) fn is_filtered(&self) -> bool {
        !self.proposes() || self.top_p().is_some() || self.max_depth.is_finite()
    }

    /// Whether a draw starts with proposals from the whole row.
    pub(crate) fn proposes(&self) -> bool {
        self.top_k == 0 && !self.uses(feature::SHAPING)
    }

    pub(crate) fn report(&self) -> Option<Report> {
        Report::from_features(self.features, self.top_n)
    }
}

/// How many times a weight halves for each unit of logit, at a temperature above 0.
pub(crate) fn scale(temperature: f32) -> f32 {
    ((LOG2_E / f64::from(temperature)) as f32).clamp(MIN_SCALE, f32::MAX)
}

fn share(p: f32) -> u64 {
    (f64::from(p) * (1u128 << 64) as f64) as u64
}

/// Half a unit in the last place lower, so that 0.1 of ten equal tokens is one of them although the
/// nearest f32 is above a tenth.
fn shade_under(p: f32) -> u64 {
    (f64::from(p) * ((1u128 << 64) - (1 << 40)) as f64) as u64
}

fn saturate(tokens: usize) -> u32 {
    u32::try_from(tokens).unwrap_or(u32::MAX)
}

fn check(settings: &Settings) -> Result<()> {
    type Range = (&'static str, fn(f32) -> bool);
    let share: Range = ("in [0, 1]", |value| (0.0..=1.0).contains(&value));
    let finite: Range = ("finite", f32::is_finite);
    let size: Range = ("finite and 0 or more", |value| value >= 0.0 && value.is_finite());
    let positive: Range = ("finite and above 0", |value| value > 0.0 && value.is_finite());
    let growth: Range = ("finite and 1 or more", |value| value >= 1.0 && value.is_finite());
    let values: [(_, _, Range); 12] = [
        ("temperature", settings.get_temperature(), ("0 or more", |value| value >= 0.0)),
        ("top-p", settings.get_top_p(), ("in (0, 1]", |value| value > 0.0 && value <= 1.0)),
        ("min-p", settings.get_min_p(), share),
        ("the repetition penalty", settings.get_repetition_penalty(), positive),
        ("the frequency penalty", settings.get_frequency_penalty(), finite),
        ("the presence penalty", settings.get_presence_penalty(), finite),
        ("top-n-sigma", settings.get_top_n_sigma(), size),
        ("typical-p", settings.get_typical_p(), share),
        ("the XTC probability", settings.get_xtc_probability(), share),
        ("the XTC threshold", settings.get_xtc_threshold(), share),
        ("the DRY multiplier", settings.get_dry_multiplier(), size),
        ("the DRY base", settings.get_dry_base(), growth),
    ];
    for (name, value, (expected, valid)) in values {
        check_setting(name, value, expected, valid(value))?;
    }
    check_range("the DRY allowed length", settings.get_dry_allowed_length(), 0, MAX_REPEAT)?;
    settings.get_logprobs().map_or(Ok(()), |report| report.check(crate::MAX_LOGPROBS))
}
