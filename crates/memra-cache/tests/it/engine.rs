//! A stand-in engine whose every byte depends on the prefix that it was computed from.

use std::hash::{DefaultHasher, Hash, Hasher};

use memra_cache::{Builder, Cache, Layout, Model, Plane, Restored, Scope, State, Stored, Tier};
use memra_core::{DType, Device, Stream};
use memra_tensor::Root;

pub(crate) const PAGE: usize = 4;
const MOST_TOKENS: usize = 256;

/// Two planes, 256 bytes a page.
pub(crate) fn dense(device: &Device) -> Layout {
    Layout::new(
        PAGE,
        [
            Plane::rows("k", device, DType::F16, 24),
            Plane::rows("v", device, DType::F16, 8).layer(1),
        ],
    )
    .unwrap()
}

/// [`dense`], with a state plane of 1,000 bytes.
pub(crate) fn hybrid(device: &Device) -> Layout {
    dense(device).with_planes([Plane::state("ssm", device, DType::F32).layer(2)]).unwrap()
}

/// `len` tokens that share nothing with those of another `name`.
pub(crate) fn text(name: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|position| name * 1000 + position).collect()
}

/// The same tokens with one more, so that all of them can hit.
pub(crate) fn and_next(tokens: &[u32]) -> Vec<u32> {
    [tokens, &[u32::MAX]].concat()
}

/// A cache with room for so many pages in each tier.
pub(crate) fn sized(layout: &Layout, device_pages: u64, host_pages: u64) -> Builder {
    Cache::builder(layout)
        .device_budget(device_pages * layout.page_bytes())
        .host_budget(host_pages * layout.page_bytes())
}

pub(crate) fn open(builder: Builder) -> (Cache, Scope) {
    let cache = builder.build().unwrap();
    let scope = cache.load_model(Model::new("model").with_fingerprint("weights")).unwrap();
    (cache, scope)
}

/// Tokens of a hit on all of `tokens`, by tier.
pub(crate) fn cached(cache: &Cache, scope: &Scope, tokens: &[u32]) -> (usize, usize) {
    let probe = cache.probe(scope, &and_next(tokens)).unwrap();
    (probe.tokens_from(Tier::Device), probe.tokens_from(Tier::Host))
}

/// Nothing is leased or lost.
pub(crate) fn assert_idle(cache: &Cache) {
    cache.settle().unwrap();
    let stats = cache.stats();
    assert_eq!(
        (stats.device.leased_bytes, stats.host.leased_bytes, cache.check_books()),
        (0, 0, 0)
    );
}

pub(crate) fn bytes_from(seed: impl Hash, len: usize) -> Vec<u8> {
    let (mut hasher, mut bytes) = (DefaultHasher::new(), vec![0; len]);
    seed.hash(&mut hasher);
    fastrand::Rng::with_seed(hasher.finish()).fill(&mut bytes);
    bytes
}

/// One request's contiguous memory.
pub(crate) struct Engine {
    pub(crate) layout: Layout,
    pub(crate) streams: Vec<Stream>,
    pub(crate) roots: Vec<Root>,
    /// By plane, for those with no rows. `None` leaves it unbound.
    pub(crate) sizes: Vec<Option<usize>>,
    /// Stands for the weights, the tenant and all else that state depends on.
    pub(crate) salt: u64,
    /// Whether bf16 planes have few exponents, as a model's do. Otherwise they are noise.
    pub(crate) is_lifelike: bool,
}

/// Plane names say how they depend on tokens: `name/pool/window/lookahead`.
fn rules(plane: &Plane) -> (usize, usize, usize) {
    let mut numbers = plane.name().split('/').skip(1).map(|number| number.parse().unwrap());
    (
        numbers.next().unwrap_or(1),
        numbers.next().filter(|&window| window > 0).unwrap_or(usize::MAX),
        numbers.next().unwrap_or(0),
    )
}

impl Engine {
    pub(crate) fn new(layout: &Layout) -> Self {
        Self::with_state(layout, 1000)
    }

    pub(crate) fn with_state(layout: &Layout, state_bytes: usize) -> Self {
        let planes = layout.planes();
        let allocate = |plane: &Plane| {
            Root::alloc(
                plane.device(),
                plane.row_bytes().map_or(state_bytes, |row| row * MOST_TOKENS),
            )
            .unwrap()
        };
        Self {
            layout: layout.clone(),
            streams: layout.devices().iter().map(|device| device.stream().unwrap()).collect(),
            roots: planes.iter().map(allocate).collect(),
            sizes: planes
                .iter()
                .map(|plane| plane.row_bytes().is_none().then_some(state_bytes))
                .collect(),
            salt: 0,
            is_lifelike: false,
        }
    }

    /// What plane `number` holds after consuming `position` of `tokens`, and its first needed byte.
    pub(crate) fn expected(
        &self,
        number: usize,
        tokens: &[u32],
        position: usize,
    ) -> (Vec<u8>, usize) {
        let (mut bytes, first_needed) = self.noise(number, tokens, position);
        if self.is_lifelike && self.layout.planes()[number].dtype() == DType::BF16 {
            bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x81 | 0x3e);
        }
        (bytes, first_needed)
    }

    fn noise(&self, number: usize, tokens: &[u32], position: usize) -> (Vec<u8>, usize) {
        let plane = &self.layout.planes()[number];
        let (pool, window, lookahead) = rules(plane);
        let Some(row_bytes) = plane.row_bytes() else {
            return (
                bytes_from(
                    (self.salt, number, &tokens[..position]),
                    self.sizes[number].unwrap_or(0),
                ),
                0,
            );
        };
        let row = |row: usize| {
            bytes_from((self.salt, number, &tokens[..(row + 1) * pool + lookahead]), row_bytes)
        };
        (
            (0..position / pool).flat_map(row).collect(),
            position.saturating_sub(window) / pool * row_bytes,
        )
    }

    fn stream_of(&self, number: usize) -> Stream {
        self.streams
            .iter()
            .find(|stream| stream.device() == self.layout.planes()[number].device())
            .unwrap()
            .clone()
    }

    pub(crate) fn write(&mut self, number: usize, bytes: &[u8]) {
        let stream = self.stream_of(number);
        self.roots[number]
            .view_mut(DType::U8, &[bytes.len()])
            .unwrap()
            .upload(bytes, &stream)
            .unwrap();
    }

    pub(crate) fn read(&self, number: usize, len: usize) -> Vec<u8> {
        self.roots[number]
            .view(DType::U8, &[len])
            .unwrap()
            .download(&self.stream_of(number))
            .unwrap()
    }

    pub(crate) fn compute(&mut self, tokens: &[u32]) {
        for number in 0..self.roots.len() {
            let (mut bytes, first_needed) =
                self.expected(number, tokens, tokens.len() - self.layout.lookahead());
            bytes[..first_needed].fill(0xdd);
            self.write(number, &bytes);
        }
    }

    pub(crate) fn scribble(&mut self) {
        (0..self.roots.len())
            .for_each(|number| self.write(number, &vec![0xee; self.roots[number].extent().len()]));
    }

    pub(crate) fn holds(&self, tokens: &[u32], position: usize) -> bool {
        (0..self.roots.len()).filter(|_| position > 0).all(|number| {
            let (bytes, first_needed) = self.expected(number, tokens, position);
            self.read(number, bytes.len())[first_needed..] == bytes[first_needed..]
        })
    }

    pub(crate) fn state(&mut self) -> State<'_> {
        let mut state = State::new(&self.layout);
        for (number, (plane, root)) in self.layout.planes().iter().zip(&mut self.roots).enumerate()
        {
            let shape = plane
                .row_bytes()
                .map(|row| vec![MOST_TOKENS, row])
                .or(self.sizes[number].map(|bytes| vec![bytes]));
            if let Some(shape) = shape {
                state.bind(number, root.view_mut(DType::U8, &shape).unwrap()).unwrap();
            }
        }
        state
    }

    /// Computes and stores `tokens`.
    pub(crate) fn store(&mut self, cache: &Cache, scope: &Scope, tokens: &[u32]) -> Stored {
        self.compute(tokens);
        let streams = self.streams.clone();
        cache.store(scope, tokens, &self.state(), streams).unwrap().wait().unwrap()
    }

    /// Restores the hit for `prompt` over garbage, and checks every byte that is said to be good.
    pub(crate) fn restore(&mut self, cache: &Cache, scope: &Scope, prompt: &[u32]) -> Restored {
        self.scribble();
        let (mut lease, streams) = (cache.lookup(scope, prompt).unwrap(), self.streams.clone());
        let restored = lease.restore_and_wait(&self.state(), streams).unwrap();
        assert!(
            self.holds(prompt, restored.tokens()),
            "wrong bytes in a hit of {}",
            restored.tokens()
        );
        restored
    }

    /// How many of `tokens` hit, when a prompt goes on from them.
    pub(crate) fn hit(&mut self, cache: &Cache, scope: &Scope, tokens: &[u32]) -> usize {
        self.restore(cache, scope, &and_next(tokens)).tokens()
    }
}
