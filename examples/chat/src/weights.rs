//! A model's tensors, from safetensors files or from a seed.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor, safetensors};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::Config;

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

/// A model that is not yet on its devices.
pub struct Weights {
    pub config: Config,
    /// Changes whenever the configuration or a weight does.
    pub(crate) fingerprint: Vec<u8>,
    /// `None` for random weights.
    tensors: Option<HashMap<String, Tensor>>,
}

impl Weights {
    /// Reads a folder that has `config.json` and safetensors files.
    pub fn read(folder: &Path) -> Result<Self> {
        let config = Config::read(&folder.join("config.json"))?;
        let mut digest = Sha256::new_with_prefix(&config.json);
        let mut tensors = HashMap::new();
        for file in weight_files(folder)? {
            let path = folder.join(file);
            let unusable = || format!("cannot use {}", path.display());
            let bytes = fs::read(&path).with_context(unusable)?;
            digest.update(&bytes);
            tensors.extend(safetensors::load_buffer(&bytes, &Device::Cpu).with_context(unusable)?);
        }
        Ok(Self { config, fingerprint: digest.finalize().to_vec(), tensors: Some(tensors) })
    }

    /// Weights seeded by their names, so every process makes the same ones. A GPU makes its own,
    /// which differ from the CPU's.
    pub fn random(config: Config) -> Self {
        let fingerprint = Sha256::new_with_prefix(&config.json).chain_update("random").finalize();
        Self { config, fingerprint: fingerprint.to_vec(), tensors: None }
    }

    pub(crate) fn tensor(
        &self,
        name: &str,
        shape: &[usize],
        device: &Device,
        dtype: DType,
    ) -> Result<Tensor> {
        let Some(tensors) = &self.tensors else {
            return Ok(random_tensor(name, shape, device)?.to_dtype(dtype)?);
        };
        let tensor = tensors.get(name).with_context(|| format!("the model has no {name}"))?;
        ensure!(tensor.dims() == shape, "{name} has shape {:?}, not {shape:?}", tensor.dims());
        Ok(tensor.to_device(device)?.to_dtype(dtype)?)
    }
}

/// The names of the safetensors files of the model in `folder`.
pub(crate) fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let Ok(index) = fs::read(folder.join(INDEX_FILE)) else {
        return Ok([SINGLE_FILE.to_owned()].into());
    };
    let index: Index = serde_json::from_slice(&index).context(INDEX_FILE)?;
    let files: BTreeSet<_> = index.weight_map.into_values().collect();
    ensure!(!files.iter().any(|file| file.contains('/')), "{INDEX_FILE} names another folder");
    Ok(files)
}

/// Ones for a norm, and otherwise uniform values that keep the activations' variance.
fn random_tensor(name: &str, shape: &[usize], device: &Device) -> Result<Tensor> {
    let &[rows, columns] = shape else { return Ok(Tensor::ones(shape, DType::F32, device)?) };
    let seed = u64::from_le_bytes(Sha256::digest(name)[..8].try_into()?);
    let bound = (3.0 / columns as f32).sqrt();
    if device.is_cuda() {
        device.set_seed(seed)?;
        return Ok(Tensor::rand(-bound, bound, shape, device)?);
    }
    // candle's generator for the CPU cannot be seeded.
    let mut random = fastrand::Rng::with_seed(seed);
    let values = (0..rows * columns).map(|_| (2.0 * random.f32() - 1.0) * bound).collect();
    Ok(Tensor::from_vec(values, shape, device)?)
}
