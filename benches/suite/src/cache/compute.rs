//! How much restores slow the model's matrix products, and the products slow them.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use memra_cache::{Cache, Tier};
use memra_core::{DType, Device, Stream};
use memra_pinned::Direction;
use memra_tensor::{Root, bf16};

use super::engine::{Engine, GIB, llama, room_for};
use super::transfers::PlainCopy;
use crate::harness::{Bench, Figure, median, medians, seconds};
use crate::state::Sample;

const SIDE: usize = 8192;
const PRODUCTS: usize = 200;

/// Reports the same with no staging, and what the restores keep of the link in each case.
pub(super) fn beside_restore(
    bench: &Bench,
    name: &str,
    gpu: &Device,
    sample: Option<&Sample>,
) -> Result<Figure> {
    let _bound = gpu.bind()?;
    let (products, plain) = (Products::new(gpu)?, PlainCopy::new(gpu, GIB, Direction::Upload)?);
    let mut engine = Engine::dense(&llama(gpu, 8)?, GIB)?.holding(sample)?;
    let mut measure = |staging: Option<u64>, name: &str| -> Result<Figure> {
        let builder = Cache::builder(&engine.layout).host_budget(room_for(GIB));
        let (cache, scope) =
            engine.cached(staging.into_iter().fold(builder, memra_cache::Builder::staging))?;
        let (mut restores, mut copies) = (Vec::new(), Vec::new());
        let beside = || {
            let running = AtomicBool::new(true);
            std::thread::scope(|threads| {
                let restorer = threads.spawn(|| -> Result<()> {
                    while running.load(Ordering::Relaxed) {
                        let time = seconds(|| engine.restore(&cache, &scope, Tier::Host))?;
                        // The last one ran partly alone.
                        restores.extend(running.load(Ordering::Relaxed).then_some(time));
                    }
                    Ok(())
                });
                let time = products.seconds();
                running.store(false, Ordering::Relaxed);
                restorer.join().expect("the restores panicked").and(time)
            })
        };
        let alone = || {
            copies.push(plain.seconds()?);
            products.seconds()
        };
        let (ours, baseline) = medians(3, beside, alone)?;
        ensure!(!restores.is_empty(), "no restore finished while the products ran");
        let mean = restores.iter().sum::<f64>() / restores.len() as f64;
        bench.report(&format!("{name}/link"), Figure::bandwidth(GIB, mean, median(copies)));
        let teraflops = |seconds: f64| (2 * SIDE * SIDE * SIDE * PRODUCTS) as f64 / seconds / 1e12;
        Ok(Figure::rate(teraflops(ours), teraflops(baseline), "TFLOP/s"))
    };
    let unstaged = format!("{name}/unstaged");
    bench.report(&unstaged, measure(Some(0), &unstaged)?);
    measure(None, name)
}

/// `cublasGemmEx`, from `cublas_api.h`.
type Gemm = unsafe extern "C" fn(
    *mut c_void,
    i32,
    i32,
    i32,
    i32,
    i32,
    *const f32,
    u64,
    i32,
    i32,
    u64,
    i32,
    i32,
    *const f32,
    u64,
    i32,
    i32,
    i32,
    i32,
) -> i32;

/// Square bf16 products of random matrices, through cuBLAS.
struct Products {
    stream: Stream,
    matrices: [Root; 3],
    handle: *mut c_void,
    gemm: Gemm,
}

impl Products {
    fn new(gpu: &Device) -> Result<Self> {
        let stream = gpu.stream()?;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut matrix = || -> Result<Root> {
            let elements: Vec<bf16> =
                (0..SIDE * SIDE).map(|_| bf16::from_f32(rng.f32() * 2.0 - 1.0)).collect();
            let mut root = Root::alloc(gpu, SIDE * SIDE * 2)?;
            root.view_mut(DType::BF16, &[SIDE * SIDE])?.upload(&elements, &stream)?;
            Ok(root)
        };
        let matrices = [matrix()?, matrix()?, matrix()?];
        let (mut handle, raw_stream) =
            (std::ptr::null_mut(), stream.raw().context("not a CUDA stream")?);
        // SAFETY: the signatures are the header's, and the library is never unloaded.
        let gemm = unsafe {
            let names =
                ["libcublas.so.13", "libcublas.so.12", "/usr/local/cuda/lib64/libcublas.so"];
            let library = names
                .into_iter()
                .find_map(|name| Library::new(name).ok())
                .context("cuBLAS is not on the library path")?;
            let library = Box::leak(Box::new(library));
            let create =
                library.get::<unsafe extern "C" fn(*mut *mut c_void) -> i32>("cublasCreate_v2")?;
            let set_stream = library.get::<unsafe extern "C" fn(*mut c_void, *mut c_void) -> i32>(
                "cublasSetStream_v2",
            )?;
            ensure!(
                create(&mut handle) == 0 && set_stream(handle, raw_stream) == 0,
                "cuBLAS did not start"
            );
            *library.get::<Gemm>("cublasGemmEx")?
        };
        Ok(Self { stream, matrices, handle, gemm })
    }

    fn seconds(&self) -> Result<f64> {
        const TRANSPOSED: i32 = 1;
        const BF16: i32 = 14;
        const COMPUTE_F32: i32 = 68;
        const ANY_ALGORITHM: i32 = -1;
        let [a, b, c] = self
            .matrices
            .each_ref()
            .map(|root| root.view(DType::U8, &[0]).map(|view| view.address()));
        let (a, b, c, n) = (a?, b?, c?, SIDE as i32);
        seconds(|| {
            for _ in 0..PRODUCTS {
                // SAFETY: the matrices are ours and of that size, and the stream is drained below.
                let status = unsafe {
                    (self.gemm)(
                        self.handle,
                        TRANSPOSED,
                        0,
                        n,
                        n,
                        n,
                        &1.0,
                        a,
                        BF16,
                        n,
                        b,
                        BF16,
                        n,
                        &0.0,
                        c,
                        BF16,
                        n,
                        COMPUTE_F32,
                        ANY_ALGORITHM,
                    )
                };
                ensure!(status == 0, "cublasGemmEx failed with {status}");
            }
            Ok(self.stream.synchronize()?)
        })
    }
}
