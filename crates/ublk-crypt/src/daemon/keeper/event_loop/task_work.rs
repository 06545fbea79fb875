//! What each task does, and what its result changes.

use std::sync::atomic::Ordering::Relaxed;

use super::{Done, Keeper};
use crate::daemon::error::{Reply, Result};
use crate::daemon::keeper::memory_reserve;
use crate::daemon::lifecycle::*;
use crate::daemon::server;
use crate::error::{Categorized, Category};
use crate::frontend::{Activity, Usage};

impl Keeper {
    pub(super) fn start_task(&mut self, task: Task) {
        if let Task::WriteBack { .. } = task {
            self.note_earlier_errors();
        }
        let (mut volume, tasks) = (self.held.volume.clone(), &mut self.held.tasks);
        match task {
            Task::Inspect => tasks.add(true, move || {
                let findings = volume.inspect();
                Done::Inspection(Box::new(volume), findings)
            }),
            Task::FinishOpening => tasks.add(false, move || {
                volume.record.endpoint.finish_opening();
                Done::Other(task, Ok(()))
            }),
            Task::OfferWriteTurn => {
                let activity = self.clients.activity().unwrap_or(Activity::Idle);
                tasks.add(true, move || Done::Other(task, volume.offer_write_turn(activity)));
            }
            Task::Dismantle => tasks.add(false, move || Done::Dismantling(volume.dismantle())),
            Task::ReleaseServer => {
                let server = self.held.servers.current().expect("it serves").process.pid;
                tasks.add(false, move || Done::Other(task, volume.release_server(server)));
            }
            Task::WriteBack { mode, serving } => {
                self.held.servers.current().inspect(|it| server::unpause(&it.process));
                self.judging_use = true;
                let usage = Usage {
                    force: mode == CloseMode::Force,
                    wait_briefly: mode == CloseMode::IfUnused,
                    serving,
                    connection: self.clients.connection().cloned(),
                };
                let endpoint = volume.record.endpoint;
                // It waits for the server, whose own waits are watched.
                tasks.add(false, move || {
                    Done::WriteBack(task, endpoint.write_back(usage).map_err(Into::into))
                });
            }
            Task::Disconnect => {
                self.clients.close();
                let written_back = self.written_back.take().unwrap_or_default();
                volume.shared.flush_failed.fetch_or(written_back.failed, Relaxed);
                tasks.add(true, move || {
                    let disconnected = volume.record.endpoint.disconnect(&volume.record.name);
                    drop(written_back);
                    Done::Other(task, disconnected.map_err(Into::into))
                });
            }
            Task::Flush => tasks.add(true, move || Done::Other(task, volume.flush())),
            Task::Resize => tasks.add(true, move || {
                let is_new = |size| size > volume.record.properties.size;
                let grow = |size| (size, if is_new(size) { volume.grow_to(size) } else { Ok(()) });
                Done::Resize(volume.possible_size().map(grow))
            }),
            Task::Exec(client) => {
                let had_key = self.key.is_some();
                let Err(error) = self.exec(client, volume);
                self.events.extend((had_key && self.key.is_none()).then_some(Event::KeyLost));
                self.events.push_back(Event::Finished(task, Err(error)));
            }
        }
    }

    pub(super) fn task_done(&mut self, done: Done) -> Option<Event> {
        let volume = &mut self.held.volume;
        Some(match done {
            Done::Activation(outcome) => self.held.servers.activated(outcome, &mut self.clients)?,
            Done::Inspection(seen, findings) => {
                volume.pinned = seen.pinned;
                memory_reserve::follow_swap(
                    findings.holds_swap,
                    &volume.shared,
                    &self.held.servers,
                );
                let (record, seen_record) = (&mut volume.record, seen.record);
                if (&record.uuid, &record.location.device)
                    != (&seen_record.uuid, &seen_record.location.device)
                {
                    (record.uuid, record.location, volume.guard) =
                        (seen_record.uuid, seen_record.location, seen.guard);
                    self.save();
                }
                Event::Inspected(findings)
            }
            Done::WriteBack(task, outcome) => {
                self.judging_use = false;
                Event::Finished(task, outcome.map(|it| self.written_back = Some(it)).map(|()| None))
            }
            Done::Resize(outcome) => Event::Finished(
                Task::Resize,
                outcome.and_then(|(size, grown)| self.resized(size, grown)),
            ),
            Done::StopSent => {
                self.held.servers.stop_sent();
                return None;
            }
            Done::Dismantling(shutdown) => Event::Dismantled(shutdown),
            Done::Other(task, outcome) => Event::Finished(task, outcome.map(|()| None)),
        })
    }

    fn resized(&mut self, size: u64, grown: Result<()>) -> Reply {
        let record = &mut self.held.volume.record;
        if size == record.properties.size {
            return Ok(Some("the size is unchanged; grow the backing store first".into()));
        }
        match &grown {
            Ok(()) => (record.properties.size, record.pending_size) = (size, None),
            Err(error) if error.category() == Category::Unsupported => {
                record.pending_size = Some(size)
            }
            Err(_) => {}
        }
        self.save();
        let untold = "this client cannot be told; the new size will show when it next connects";
        grown.map(|()| (!self.clients.announce_resize()).then(|| untold.into()))
    }
}
