//! A tiny model as files, and its forward pass in plain arithmetic.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use candle_core::{Device, Tensor};
use serde_json::{Map, json};

const HIDDEN: usize = 64;
const DIM: usize = 16;
const LAYERS: usize = 3;

pub struct Model(HashMap<String, (Vec<usize>, Vec<f32>)>);

impl Model {
    /// Weights in the shape of `models/tiny.json`.
    pub fn seeded(seed: u64) -> Self {
        let mut shapes = vec![
            ("model.embed_tokens".to_owned(), vec![512, HIDDEN]),
            ("model.norm".to_owned(), vec![HIDDEN]),
            ("lm_head".to_owned(), vec![512, HIDDEN]),
        ];
        for layer in 0..LAYERS {
            let parts = [
                ("input_layernorm", vec![HIDDEN]),
                ("post_attention_layernorm", vec![HIDDEN]),
                ("self_attn.q_proj", vec![HIDDEN, HIDDEN]),
                ("self_attn.k_proj", vec![2 * DIM, HIDDEN]),
                ("self_attn.v_proj", vec![2 * DIM, HIDDEN]),
                ("self_attn.o_proj", vec![HIDDEN, HIDDEN]),
                ("mlp.gate_proj", vec![128, HIDDEN]),
                ("mlp.up_proj", vec![128, HIDDEN]),
                ("mlp.down_proj", vec![HIDDEN, 128]),
            ];
            shapes
                .extend(parts.map(|(part, shape)| (format!("model.layers.{layer}.{part}"), shape)));
        }
        let mut random = fastrand::Rng::with_seed(seed);
        let filled = shapes.into_iter().map(|(name, shape)| {
            let middle = if shape.len() == 1 { 1.0 } else { 0.0 };
            let values = (0..shape.iter().product()).map(|_| middle + 0.4 * (random.f32() - 0.5));
            (name, (shape, values.collect()))
        });
        Self(filled.collect())
    }

    /// Writes a model folder with two shards, whose tokenizer knows the words `w0` to `w511`.
    pub fn write(&self, folder: &Path) {
        let (mut shards, mut index) = (HashMap::<_, HashMap<_, _>>::new(), Map::new());
        for (name, (shape, values)) in &self.0 {
            let file = if name.contains("mlp") { "a.safetensors" } else { "b.safetensors" };
            let tensor = Tensor::from_slice(values, shape.as_slice(), &Device::Cpu).unwrap();
            shards.entry(file).or_default().insert(format!("{name}.weight"), tensor);
            index.insert(format!("{name}.weight"), file.into());
        }
        for (file, tensors) in shards {
            candle_core::safetensors::save(&tensors, folder.join(file)).unwrap();
        }
        let words: Map<_, _> = (0..512).map(|id| (format!("w{id}"), id.into())).collect();
        let tokenizer = json!({
            "model": { "type": "WordLevel", "vocab": words, "unk_token": "w0" },
            "pre_tokenizer": { "type": "WhitespaceSplit" },
        });
        let template = "{{ bos_token }} {% for m in messages %}{{ m.content }} {% endfor %}";
        let files = [
            ("config.json", include_str!("../../models/tiny.json").parse().unwrap()),
            ("model.safetensors.index.json", json!({ "weight_map": index })),
            ("tokenizer.json", tokenizer),
            ("tokenizer_config.json", json!({ "bos_token": "w1", "chat_template": template })),
        ];
        for (name, contents) in files {
            fs::write(folder.join(name), contents.to_string()).unwrap();
        }
    }

    /// The logits after `prompt`, a token at a time and with no tensor library.
    pub fn logits(&self, prompt: &[u32]) -> Vec<f32> {
        let mut past = vec![Vec::new(); LAYERS];
        let mut hidden = Vec::new();
        for (position, &token) in prompt.iter().enumerate() {
            hidden = self.0["model.embed_tokens"].1[token as usize * HIDDEN..][..HIDDEN].to_vec();
            for (layer, past) in past.iter_mut().enumerate() {
                let name = |part: &str| format!("model.layers.{layer}.{part}");
                let input = self.norm(&name("input_layernorm"), &hidden);
                let project = |part: &str| self.times(&name(&format!("self_attn.{part}")), &input);
                past.push((rotate(project("k_proj"), position), project("v_proj")));
                let mixed = attend(&rotate(project("q_proj"), position), past);
                add(&mut hidden, &self.times(&name("self_attn.o_proj"), &mixed));

                let input = self.norm(&name("post_attention_layernorm"), &hidden);
                let [gate, up] =
                    ["mlp.gate_proj", "mlp.up_proj"].map(|part| self.times(&name(part), &input));
                let inner: Vec<_> =
                    gate.iter().zip(up).map(|(g, u)| g / (1.0 + (-g).exp()) * u).collect();
                add(&mut hidden, &self.times(&name("mlp.down_proj"), &inner));
            }
        }
        self.times("lm_head", &self.norm("model.norm", &hidden))
    }

    fn times(&self, name: &str, input: &[f32]) -> Vec<f32> {
        self.0[name].1.chunks(input.len()).map(|row| dot(row, input)).collect()
    }

    fn norm(&self, name: &str, input: &[f32]) -> Vec<f32> {
        let size = (dot(input, input) / HIDDEN as f32 + 1e-5).sqrt();
        input.iter().zip(&self.0[name].1).map(|(x, weight)| x / size * weight).collect()
    }
}

fn attend(queries: &[f32], past: &[(Vec<f32>, Vec<f32>)]) -> Vec<f32> {
    let mut mixed = Vec::new();
    for (head, query) in queries.chunks(DIM).enumerate() {
        let start = head / 2 * DIM;
        let weights: Vec<_> =
            past.iter().map(|(key, _)| (dot(query, &key[start..]) / 4.0).exp()).collect();
        let total: f32 = weights.iter().sum();
        mixed.extend((start..start + DIM).map(|i| {
            past.iter().zip(&weights).map(|((_, value), weight)| weight * value[i]).sum::<f32>()
                / total
        }));
    }
    mixed
}

fn rotate(mut heads: Vec<f32>, position: usize) -> Vec<f32> {
    for head in heads.chunks_mut(DIM) {
        for i in 0..DIM / 2 {
            let (sin, cos) = (position as f32 / 1e4f32.powf(i as f32 / 8.0)).sin_cos();
            let (a, b) = (head[i], head[i + DIM / 2]);
            (head[i], head[i + DIM / 2]) = (a * cos - b * sin, a * sin + b * cos);
        }
    }
    heads
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(sum: &mut [f32], more: &[f32]) {
    sum.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}
