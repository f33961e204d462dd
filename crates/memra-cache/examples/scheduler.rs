//! A paged engine's scheduler: chunked prefill, polled loads, shared prefills, preemption, several
//! samples of one prompt, and speculation. It checks its replies against a run with no cache.

use std::collections::{BTreeMap, VecDeque};

use memra_cache::memra_core::{DType, Device, Stream};
use memra_cache::memra_tensor::Root;
use memra_cache::{
    BlockTable, Cache, Error, Layout, Lease, LoadStatus, Model, Place, Plane, Pool, Restored,
    Scope, Ticket,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BLOCKS: usize = 24;
const PAGE: usize = 16;
/// The most prompt tokens that one request computes in a step.
const CHUNK: usize = 48;
const DRAFT_TOKENS: usize = 3;
const FINAL_TOKENS: usize = 160;

struct Request {
    /// The prompt's number, and which sample of it this is.
    id: (u32, u32),
    /// How many more samples to fork from it once its prompt is computed.
    forks: u32,
    tokens: Vec<u32>,
    /// How many of the tokens have their state in the table.
    computed: usize,
}

/// What a request that is not running waits for.
#[expect(
    clippy::large_enum_variant,
    reason = "there is one for each request, and it changes often"
)]
enum Waiting {
    Turn,
    Parking(Ticket<Lease>),
    Loading(Lease),
    Restoring(BlockTable, Ticket<Restored>),
}

struct Engine {
    cache: Cache,
    scope: Scope,
    stream: Stream,
    /// The pool. A token's state is one number, a hash of all the tokens up to it.
    pool: Root,
    waiting: VecDeque<(Request, Waiting)>,
    /// Oldest first.
    running: Vec<(Request, BlockTable)>,
    replies: BTreeMap<(u32, u32), Vec<u32>>,
    preemptions: usize,
}

impl Engine {
    /// Moves each waiting request one stage on, if it can go. Nothing here blocks.
    fn admit(&mut self) -> Result<()> {
        let mut free = self.cache.free_blocks();
        for (mut request, waiting) in std::mem::take(&mut self.waiting) {
            let needed = request.tokens.len() / PAGE + 1;
            let next = match waiting {
                Waiting::Turn => {
                    // If another request is computing this prompt, its pages are worth the wait.
                    let probe = self.cache.probe(&self.scope, &request.tokens)?;
                    if needed > free || probe.upcoming_tokens() > probe.tokens() {
                        Waiting::Turn
                    } else {
                        let lease = self.cache.lookup(&self.scope, &request.tokens)?;
                        self.restore(lease, needed, &mut free)?
                    }
                }
                Waiting::Parking(mut ticket) => {
                    ticket.poll().transpose()?.map_or(Waiting::Parking(ticket), Waiting::Loading)
                }
                Waiting::Loading(lease) => self.restore(lease, needed, &mut free)?,
                Waiting::Restoring(table, mut ticket) => match ticket.poll() {
                    Some(restored) => {
                        request.computed = restored?.tokens();
                        self.running.push((request, table));
                        continue;
                    }
                    None => Waiting::Restoring(table, ticket),
                },
            };
            self.waiting.push_back((request, next));
        }
        Ok(())
    }

    /// Gives a hit its table, once it has come from the disk and the pool has room.
    fn restore(&self, mut lease: Lease, needed: usize, free: &mut usize) -> Result<Waiting> {
        if lease.poll() == LoadStatus::Loading || needed > *free && !self.running.is_empty() {
            return Ok(Waiting::Loading(lease));
        }
        *free = free.saturating_sub(needed);
        match lease.restore_paged(Place::NONE, &self.stream) {
            Ok((table, restored)) => Ok(Waiting::Restoring(table, restored)),
            Err(Error::NoRoom { .. }) => Ok(Waiting::Loading(lease)),
            Err(error) => Err(error.into()),
        }
    }

    fn step(&mut self) -> Result<()> {
        let (mut forked, mut is_full) = (Vec::new(), false);
        for (request, table) in &mut self.running {
            match advance(request, table, &mut self.pool, &self.stream, &mut forked) {
                Err(error) if matches!(error.downcast_ref(), Some(Error::NoRoom { .. })) => {
                    is_full = true
                }
                advanced => advanced?,
            }
        }
        self.running.append(&mut forked);
        let computed = self
            .running
            .iter_mut()
            .map(|(request, table)| (table, &request.tokens[..request.computed]));
        drop(self.cache.publish(computed, &self.stream)?);

        for (request, _) in
            self.running.extract_if(.., |(request, _)| request.tokens.len() == FINAL_TOKENS)
        {
            self.replies.insert(request.id, request.tokens);
        }
        if let Some((request, mut table)) = self.running.pop_if(|_| is_full) {
            // If the host has no room for its state either, the request starts again from its hit.
            let parked = match table.park(request.computed, Place::NONE, &self.stream) {
                Err(Error::NoRoom { .. }) => Waiting::Turn,
                ticket => Waiting::Parking(ticket?),
            };
            self.waiting.push_front((request, parked));
            self.preemptions += 1;
        }
        Ok(())
    }
}

/// One request's part of a step. After `NoRoom` it can be called again.
fn advance(
    request: &mut Request,
    table: &mut BlockTable,
    pool: &mut Root,
    stream: &Stream,
    forked: &mut Vec<(Request, BlockTable)>,
) -> Result<()> {
    let last = request.tokens.len() - 1;
    if request.computed < last {
        let end = last.min(request.computed + CHUNK);
        table.grow(end, stream)?;
        forward(pool, table, &request.tokens[..end], request.computed, stream)?;
        request.computed = end;
        return Ok(());
    }
    while request.forks > 0 {
        let (id, tokens) = ((request.id.0, request.forks), request.tokens.clone());
        forked.push((Request { id, forks: 0, tokens, computed: last }, table.fork(last, stream)?));
        request.forks -= 1;
    }
    // The draft guesses that the last token repeats. One pass checks all its guesses.
    let mut guess = request.tokens.clone();
    guess.resize((guess.len() + DRAFT_TOKENS).min(FINAL_TOKENS - 1), guess[last]);
    table.grow(guess.len(), stream)?;
    // If another request published the same pages first, one copy is enough.
    table.merge(stream)?;
    for (position, state) in (last + 1..).zip(forward(pool, table, &guess, last, stream)?) {
        request.tokens.push(sample(state, request.id.1));
        if guess.get(position) != request.tokens.last() {
            break;
        }
    }
    request.computed = request.tokens.len() - 1;
    Ok(table.truncate(request.computed, stream)?)
}

/// The model. It reads the state before `from` out of the pool, and writes and returns the rest.
fn forward(
    pool: &mut Root,
    table: &BlockTable,
    tokens: &[u32],
    from: usize,
    stream: &Stream,
) -> Result<Vec<u32>> {
    let slot = |position: usize| table.blocks()[position / PAGE] as usize * PAGE + position % PAGE;
    let (mut state, mut states) = (0, Vec::new());
    if from > 0 {
        state = pool
            .view(DType::U32, &[BLOCKS * PAGE])?
            .narrow(0, slot(from - 1), 1)?
            .download(stream)?[0];
    }
    for (position, &token) in tokens.iter().enumerate().skip(from) {
        state = next_state(state, token);
        pool.view_mut(DType::U32, &[BLOCKS * PAGE])?
            .narrow(0, slot(position), 1)?
            .upload(&[state], stream)?;
        states.push(state);
    }
    Ok(states)
}

fn next_state(state: u32, token: u32) -> u32 {
    (state ^ token).wrapping_add(1).wrapping_mul(0x9e37_79b1).rotate_left(13)
}

fn sample(state: u32, seed: u32) -> u32 {
    next_state(state, seed) % 3
}

/// Prompts 0 and 1 are equal, and all start with one system prompt.
fn prompt(number: u32) -> Vec<u32> {
    (100..164).chain([1000 + number.max(1); 27]).collect()
}

fn main() -> Result<()> {
    let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());
    let layout = Layout::new(PAGE, [Plane::rows("state", &device, DType::U32, 1)])?;
    let mut pool = Root::alloc(&device, BLOCKS * PAGE * 4)?;
    // SAFETY: the model touches only the blocks of live tables, on the stream that they are given.
    let blocks = unsafe { Pool::register(&layout, [pool.view_mut(DType::U32, &[BLOCKS, PAGE])?])? };
    let cache = Cache::builder(&layout).pool(blocks).host_budget(1 << 20).build()?;
    let (scope, stream) = (cache.load_model(Model::new("example"))?, device.stream()?);
    let request = |number| Request {
        id: (number, 0),
        forks: number % 3,
        tokens: prompt(number),
        computed: 0,
    };
    let waiting = (0..6).map(|number| (request(number), Waiting::Turn)).collect();
    let mut engine = Engine {
        cache,
        scope,
        stream,
        pool,
        waiting,
        running: Vec::new(),
        replies: BTreeMap::new(),
        preemptions: 0,
    };
    while !engine.waiting.is_empty() || !engine.running.is_empty() {
        engine.admit()?;
        engine.step()?;
    }

    for (&(number, seed), reply) in &engine.replies {
        let mut uncached = prompt(number);
        while uncached.len() < FINAL_TOKENS {
            uncached.push(sample(uncached.iter().copied().fold(0, next_state), seed));
        }
        assert_eq!(*reply, uncached, "sample {seed} of prompt {number}");
    }
    assert_eq!(engine.replies.len(), 12);
    println!("12 replies equal an uncached run's, after {} preemptions", engine.preemptions);
    Ok(())
}
