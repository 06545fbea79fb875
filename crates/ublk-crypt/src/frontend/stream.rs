//! `export` and `import`: plaintext to or from a file or pipe, front to back.

use std::io::{self, Read};

use super::error::{Error, Result};
use crate::error::IoContext;
use crate::queue::{
    Config, Event, Op, Outcome, Plaintext, Queue, Request, SECTOR, Sharing, Span, Tag,
};
use crate::secret::Secret;
use crate::volume::{Access, Volume};

/// Inline I/O is done when it returns, so one buffer will do, small enough to stay in the cache.
const INLINE: (u16, usize) = (1, 128 << 10);
/// The depth and chunk size that keep a disk busy.
const QUEUED: (u16, usize) = (8, 512 << 10);

/// Chunks in flight, which take their tags in rotation and are waited for in order.
struct Pipeline<'a> {
    /// Before the buffers, so that it has drained when they are dropped.
    queue: Queue<'a>,
    buffers: Vec<Secret>,
    chunk: usize,
    /// For each tag, its request and, once it has finished, the outcome.
    chunks: Vec<Option<(Request, Option<Outcome>)>>,
}

impl<'a> Pipeline<'a> {
    fn new(volume: &'a Volume, sharing: &'a Sharing, access: Access) -> Result<Self> {
        let (depth, chunk) = if access == Access::Inline { INLINE } else { QUEUED };
        let buffers = (0..depth).map(|_| Secret::zeroed(chunk)).collect::<io::Result<_>>()?;
        let config = Config { index: 0, depth, access, locked: false };
        let mut queue = Queue::new(volume, sharing, config)?;
        queue.enable(None)?;
        queue.hold_fence(true)?;
        Ok(Self { queue, buffers, chunk, chunks: vec![None; depth.into()] })
    }

    fn buffer(&mut self, tag: Tag) -> &mut [u8] {
        assert!(self.chunks[usize::from(tag)].is_none(), "the queue has the buffer");
        &mut self.buffers[usize::from(tag)]
    }

    fn tags(&self) -> impl Iterator<Item = Tag> + Clone + use<> {
        0..self.chunks.len() as Tag
    }

    fn start(&mut self, tag: Tag, op: Op, offset: u64, len: u64) {
        let request = Request { op, sector: offset / SECTOR, len, durable: false };
        let data = &mut self.buffer(tag)[..len as usize];
        let span = Span { start: data.as_mut_ptr(), len: data.len() };
        self.chunks[usize::from(tag)] = Some((request, None));
        // SAFETY: the buffer outlives the queue, and is not lent out until the request has finished.
        unsafe { self.queue.submit(tag, request, Plaintext::Memory(&[span])) };
        while self.queue.work() {}
        self.queue.poll();
    }

    /// Waits for the tag's request, if it has one, and returns its length.
    fn finish(&mut self, tag: Tag) -> Result<Option<usize>> {
        loop {
            while let Some(Event::Finished(done, outcome)) = self.queue.next_event() {
                self.chunks[usize::from(done)].as_mut().expect("the tag was started").1 =
                    Some(outcome);
            }
            match self.chunks[usize::from(tag)] {
                None => return Ok(None),
                Some((_, None)) => self.queue.wait(),
                Some((request, Some(outcome))) => {
                    self.chunks[usize::from(tag)] = None;
                    let (op, offset) = (request.op, request.sector * SECTOR);
                    outcome.doing(format_args!("{op:?} failed at byte {offset} of the volume"))?;
                    return Ok(Some(request.len as usize));
                }
            }
        }
    }

    fn run_alone(&mut self, tag: Tag, op: Op, offset: u64, len: u64) -> Result<()> {
        self.start(tag, op, offset, len);
        self.finish(tag).map(drop)
    }

    fn drain(&mut self) -> Result<()> {
        self.tags().try_for_each(|tag| self.finish(tag).map(drop))
    }

    /// Writes `bytes` at the start of a sector, and keeps the rest of it.
    fn write_partial_sector(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.run_alone(0, Op::Read, offset, SECTOR)?;
        self.buffer(0)[..bytes.len()].copy_from_slice(bytes);
        self.run_alone(0, Op::Write, offset, SECTOR)
    }
}

/// Passes all of the volume's plaintext to `deliver`, a chunk and its offset at a time.
pub fn export(
    volume: &Volume,
    mut deliver: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> Result<()> {
    // The page cache reads ahead of a sequential reader, and may already hold the data.
    let sharing = Sharing::new(1)?;
    let mut pipeline = Pipeline::new(volume, &sharing, Access::Inline)?;
    let size = volume.shared.size();
    for offset in (0..size).step_by(pipeline.chunk) {
        let len = (size - offset).min(pipeline.chunk as u64);
        pipeline.run_alone(0, Op::Read, offset, len)?;
        deliver(&pipeline.buffer(0)[..len as usize], offset)?;
    }
    Ok(())
}

/// Writes all of `input` to the start of the volume and flushes it. Returns how much that was.
pub fn import(volume: &Volume, mut input: impl Read, mut progress: impl FnMut(u64)) -> Result<u64> {
    let access = match volume.store.best_access(volume.geometry.data_offset, SECTOR as u32) {
        Access::Direct => Access::Direct,
        _ => Access::Inline,
    };
    let sharing = Sharing::new(1)?;
    let mut pipeline = Pipeline::new(volume, &sharing, access)?;
    let size = volume.shared.size();
    let mut written = 0;
    for tag in pipeline.tags().cycle() {
        pipeline.finish(tag)?;
        let room = (size - written).min(pipeline.chunk as u64) as usize;
        let buffer = &mut pipeline.buffer(tag)[..room];
        let filled = fill(&mut input, buffer)
            .doing(format_args!("cannot read the input after {written} bytes"))?;
        let whole = filled - filled % SECTOR as usize;
        let tail = (whole < filled).then(|| Secret::copy_of(&buffer[whole..filled])).transpose()?;
        pipeline.start(tag, Op::Write, written, whole as u64);
        if let Some(tail) = tail {
            pipeline.drain()?;
            pipeline.write_partial_sector(written + whole as u64, &tail)?;
        }
        written += filled as u64;
        progress(written);
        if filled < pipeline.chunk {
            break;
        }
    }
    pipeline.drain()?;
    pipeline.run_alone(0, Op::Flush, 0, 0)?;
    if written == size && fill(&mut input, &mut [0]).doing("cannot read the input")? > 0 {
        return Err(Error::InputTooLarge(written));
    }
    Ok(written)
}

/// Reads until the buffer is full or the input ends.
fn fill(input: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match input.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}
