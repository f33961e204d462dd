//! A small recurrent model with attention gives the same output with the cache as without.

use memra_cache::{Cache, Layout, Plane, Scope, State};
use memra_core::testing::on_every_backend;
use memra_core::{DType, Stream};
use memra_tensor::Root;

use crate::engine::{assert_idle, open};

const WIDTH: usize = 8;
const MOST_TOKENS: usize = 120;

#[derive(Clone, Default)]
struct Network {
    keys: Vec<f32>,
    hidden: [f32; WIDTH],
    logits: [f32; WIDTH],
}

impl Network {
    fn step(&mut self, token: u32) {
        let before = self.hidden;
        self.hidden = std::array::from_fn(|i| {
            (0.9 * before[(i + 3) % WIDTH] + ((token as usize * WIDTH + i) as f32).sin()).tanh()
        });
        self.keys.extend(self.hidden);
        let score = |key: &[f32]| key.iter().zip(self.hidden).map(|(a, b)| a * b).sum::<f32>();
        self.logits = std::array::from_fn(|i| {
            self.keys.chunks(WIDTH).map(|key| score(key).exp() * key[i]).sum()
        });
    }
}

/// The network's state, on the device.
struct Resident {
    layout: Layout,
    stream: Stream,
    roots: [Root; 3],
}

impl Resident {
    fn state(&mut self) -> State<'_> {
        let mut state = State::new(&self.layout);
        let shapes: [&[usize]; 3] = [&[MOST_TOKENS, WIDTH], &[WIDTH], &[WIDTH]];
        for (plane, (root, shape)) in self.roots.iter_mut().zip(shapes).enumerate() {
            state.bind(plane, root.view_mut(DType::F32, shape).unwrap()).unwrap();
        }
        state
    }

    /// Returns the logits after `prompt`, and how many tokens it computed.
    fn serve(&mut self, cache: &Cache, scope: &Scope, prompt: &[u32]) -> ([f32; WIDTH], usize) {
        let (mut lease, stream) = (cache.lookup(scope, prompt).unwrap(), self.stream.clone());
        let hit = lease.restore_and_wait(&self.state(), &stream).unwrap().tokens();
        let read = |plane: usize, len| {
            self.roots[plane].view(DType::F32, &[len]).unwrap().download::<f32>(&stream).unwrap()
        };
        let mut network = Network::default();
        if hit > 0 {
            network = Network {
                keys: read(0, hit * WIDTH),
                hidden: read(1, WIDTH).try_into().unwrap(),
                logits: read(2, WIDTH).try_into().unwrap(),
            };
        }
        for position in hit + 1..=prompt.len() {
            network.step(prompt[position - 1]);
            if position == lease.matched_tokens() || position == prompt.len() {
                for (root, values) in
                    self.roots.iter_mut().zip([&network.keys[..], &network.hidden, &network.logits])
                {
                    root.view_mut(DType::F32, &[values.len()])
                        .unwrap()
                        .upload(values, &stream)
                        .unwrap();
                }
                cache
                    .store(scope, &prompt[..position], &self.state(), &stream)
                    .unwrap()
                    .wait()
                    .unwrap();
            }
        }
        (network.logits, prompt.len() - hit)
    }
}

on_every_backend! {
    fn random_conversations_with_branches_give_the_uncached_output(rig) {
        let device = rig.device();
        let planes = [Plane::rows("keys", device, DType::F32, WIDTH), Plane::state("hidden", device, DType::F32), Plane::logits("logits", device, DType::F32)];
        let layout = Layout::new(4, planes).unwrap();
        let (cache, scope) = open(Cache::builder(&layout).device_budget(6 << 10).host_budget(40 << 10));
        let roots = [(); 3].map(|()| Root::alloc(device, MOST_TOKENS * WIDTH * 4).unwrap());
        let mut resident = Resident { layout, stream: device.stream().unwrap(), roots };
        let mut check = |prompt: &[u32]| {
            let mut uncached = Network::default();
            prompt.iter().for_each(|&token| uncached.step(token));
            let (logits, computed) = resident.serve(&cache, &scope, prompt);
            assert_eq!(logits.map(f32::to_bits), uncached.logits.map(f32::to_bits));
            computed
        };
        for len in [7, 8, 9] {
            assert_eq!([check(&vec![len as u32; len]), check(&vec![len as u32; len])], [len, 0]);
        }

        let (mut rng, mut prompts) = (fastrand::Rng::with_seed(1), vec![vec![0]]);
        let (mut computed, mut total) = (0, 0);
        for _ in 0..300 {
            let mut prompt = prompts[prompts.len().saturating_sub(rng.usize(1..20))].clone();
            prompt.truncate(if rng.u8(..4) == 0 { rng.usize(1..=prompt.len()) } else { MOST_TOKENS - 10 });
            prompt.extend((0..rng.usize(..10)).map(|_| rng.u32(..3)));
            (computed, total) = (computed + check(&prompt), total + prompt.len());
            prompts.push(prompt);
        }
        let stats = cache.stats();
        assert!(computed < total / 2 && stats.host.hits > 0 && stats.host.evictions > 0, "{computed} of {total}, {stats:?}");
        assert_idle(&cache);
    }
}
