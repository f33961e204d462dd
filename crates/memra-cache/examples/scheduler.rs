//! A paged engine's scheduler loop: admit, grow, step, publish, and preempt when the pool is full.

use std::collections::VecDeque;

use memra_cache::{Attention, BlockTable, Cache, Error, Layout, Lease, Model, Place, Pool};
use memra_core::{DType, Device};
use memra_tensor::Root;

const BLOCKS: usize = 24;
const FINAL_TOKENS: usize = 160;

struct Request {
    tokens: Vec<u32>,
    /// Its state, while it is preempted.
    parked: Option<Lease>,
}

fn main() -> Result<(), Error> {
    let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());
    let stream = device.stream()?;
    let layout = Layout::dense(&device, 16, 2, Attention::new(2, 64, DType::BF16))?;
    let shape = [BLOCKS, 16, 2, 64];
    let planes =
        layout.planes().iter().map(|_| Root::alloc(&device, shape.iter().product::<usize>() * 2));
    let mut planes = planes.collect::<Result<Vec<_>, _>>()?;
    let views = planes.iter_mut().map(|plane| plane.view_mut(DType::BF16, &shape));
    // SAFETY: the model would touch only the blocks of live tables, on `stream`.
    let pool = unsafe { Pool::register(&layout, views.collect::<Result<Vec<_>, _>>()?)? };
    let cache = Cache::builder(&layout).pool(pool).host_budget(64 << 20).build()?;
    let scope = cache.load_model(Model::new("example"))?;

    // Six requests with one system prompt, which together outgrow the pool.
    let prompt = |request: u32| (0..64).chain([1000 + request; 20]).collect();
    let mut waiting: VecDeque<_> =
        (0..6).map(|request| Request { tokens: prompt(request), parked: None }).collect();
    let (mut running, mut preemptions) = (Vec::<(Request, BlockTable)>::new(), 0);
    while !waiting.is_empty() || !running.is_empty() {
        let device_tier = cache.stats().device;
        let free_blocks =
            (device_tier.capacity_bytes - device_tier.leased_bytes) / layout.page_bytes();
        if waiting.front().is_some_and(|next| next.tokens.len().div_ceil(16) < free_blocks as usize)
            && let Some(mut request) = waiting.pop_front()
        {
            let lease =
                request.parked.take().map_or_else(|| cache.lookup(&scope, &request.tokens), Ok)?;
            let (mut table, restored) = lease.into_table(Place::NONE, &stream)?;
            println!(
                "admitted with {} of {} tokens in place",
                restored.wait()?.tokens(),
                request.tokens.len()
            );
            table.grow(request.tokens.len(), &stream)?;
            running.push((request, table));
        }

        for (mut request, mut table) in std::mem::take(&mut running) {
            match table.grow(request.tokens.len(), &stream) {
                Err(Error::NoRoom { .. }) => {
                    request.parked =
                        Some(table.park(request.tokens.len() - 1, Place::NONE, &stream)?.wait()?);
                    waiting.push_back(request);
                    preemptions += 1;
                    continue;
                }
                grown => grown?,
            }
            // The forward pass goes here: it reads and writes `table.blocks()`, on `stream`.
            drop(table.publish(&request.tokens, Place::NONE, &stream)?);
            request.tokens.push(7);
            if request.tokens.len() < FINAL_TOKENS {
                running.push((request, table));
            }
        }
    }
    println!("done, after {preemptions} preemptions");
    cache.settle()
}
