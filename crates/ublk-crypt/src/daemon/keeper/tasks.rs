//! Work that may wait for any length of time, each piece on a thread of its own.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::eventfd::{EfdFlags, EventFd};

/// Stacks are locked in memory, so they are no larger than reading a header needs.
const STACK_SIZE: usize = 256 << 10;

type Work<T> = Arc<Mutex<Option<Box<dyn FnOnce() -> T + Send>>>>;

struct Running<T> {
    id: u64,
    work: Work<T>,
    /// `None` while no thread can be had.
    thread: Option<JoinHandle<()>>,
    /// Set if it can take long only when the store is stalled.
    waiting_since: Option<Instant>,
}

pub struct Tasks<T> {
    running: Vec<Running<T>>,
    next_id: u64,
    sender: Sender<(u64, T)>,
    results: Receiver<(u64, T)>,
    finished: Arc<EventFd>,
}

impl<T: Send + 'static> Tasks<T> {
    pub fn new() -> nix::Result<Self> {
        let finished =
            Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let (sender, results) = mpsc::channel();
        Ok(Self { running: Vec::new(), next_id: 0, sender, results, finished })
    }

    pub fn add(&mut self, waits_for_store: bool, work: impl FnOnce() -> T + Send + 'static) {
        self.next_id += 1;
        self.running.push(Running {
            id: self.next_id,
            work: Arc::new(Mutex::new(Some(Box::new(work)))),
            thread: None,
            waiting_since: waits_for_store.then(Instant::now),
        });
    }

    /// Returns false if some have no thread yet, and this should be called again soon.
    pub fn start_threads(&mut self) -> bool {
        self.running.iter_mut().filter(|task| task.thread.is_none()).all(|task| {
            let (id, work) = (task.id, task.work.clone());
            let (results, finished) = (self.sender.clone(), self.finished.clone());
            let run = move || {
                let work = work.lock().ok().and_then(|mut work| work.take());
                let _ = results.send((id, work.expect("a task gets one thread")()));
                let _ = finished.write(1);
            };
            task.thread = thread::Builder::new().stack_size(STACK_SIZE).spawn(run).ok();
            task.thread.is_some()
        })
    }

    pub fn take_results(&mut self) -> Vec<T> {
        let _ = self.finished.read();
        let join = |(id, result)| {
            let done = self.running.extract_if(.., |task| task.id == id);
            done.filter_map(|task| task.thread).for_each(|thread| drop(thread.join()));
            result
        };
        self.results.try_iter().map(join).collect()
    }

    /// How long a task has been waiting for the store, if any is.
    pub fn longest_wait(&self) -> Option<Duration> {
        self.running.iter().filter_map(|task| Some(task.waiting_since?.elapsed())).max()
    }
}

impl<T> AsFd for Tasks<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.finished.as_fd()
    }
}
