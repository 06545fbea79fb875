//! Deaths, failed starts, stalls, full disks and overlapping commands, in any order.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::world::{Server, Successor, World};
use crate::daemon::error::Error;
use crate::daemon::lifecycle::*;
use crate::frontend;

const HISTORIES: u64 = 100_000;

const COMMANDS: [Command; 12] = [
    Command::Refresh,
    Command::Refresh,
    Command::Resize,
    Command::Suspend,
    Command::Suspend,
    Command::Resume,
    Command::Resume,
    Command::Resume,
    Command::CancelDeferredClose,
    Command::Close(CloseMode::IfUnused),
    Command::Close(CloseMode::WhenUnused),
    Command::Close(CloseMode::Force),
];

/// Something under way that can now come to its end.
#[derive(Clone, Copy, Debug)]
enum Progress {
    Successor(Successor),
    Drained,
    Task(Task),
    Timer(Timer),
    StallReport,
}

struct History {
    world: World,
    random: Rng,
    last_client: ClientId,
    /// Every server crashes as soon as it serves.
    crashing: bool,
    header_replaced: bool,
    store_deleted: bool,
    swapping: bool,
}

impl History {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let origin =
            random.choice([Origin::Open, Origin::Open, Origin::Reopen, Origin::Refresh]).unwrap();
        let serving = origin != Origin::Open && random.bool();
        let has_key = origin != Origin::Refresh || random.u8(..4) > 0;
        let mut world = World::default();
        (world.has_key, world.opened) = (has_key, origin != Origin::Open);
        (world.server, world.in_use) = (serving.then_some(Server::Serving), random.u8(..8) > 0);
        world.start(Initial {
            origin,
            client: 0,
            has_key,
            serving,
            deferred_close: false,
            recoverable: true,
        });
        Self {
            world,
            random,
            last_client: 0,
            crashing: false,
            header_replaced: false,
            store_deleted: false,
            swapping: false,
        }
    }

    fn command(&mut self, command: Command) {
        self.last_client += 1;
        self.world.forced |= command == Command::Close(CloseMode::Force);
        self.world.clients.insert(self.last_client, Some(command));
        self.world.send(Event::Command(self.last_client, command));
        self.finish_exec();
    }

    fn upset(&mut self) {
        let world = &mut self.world;
        match self.random.u8(..100) {
            0..3 => world.send(Event::ClientStopped(self.random.bool())),
            3..40 => {
                let command = self.random.choice(COMMANDS).unwrap();
                self.command(command)
            }
            40..50 => world.stalled ^= true,
            50..60 => world.starts_fail ^= true,
            60..65 => world.directory_full ^= true,
            65..67 => world.in_use = !world.in_use && !world.written_back,
            67..77 => self.end_server(Exit::Ended),
            77..85 => self.end_successor(Exit::Ended),
            85..87 => self.crashing ^= true,
            87..91 => {
                let clients: Vec<_> = world.clients.keys().copied().collect();
                if let Some(client) = self.random.choice(clients) {
                    world.clients.remove(&client);
                    world.send(Event::Hangup(client));
                }
            }
            91..96 => {
                self.header_replaced |= self.random.u8(..8) == 0;
                self.store_deleted |= self.random.u8(..8) == 0;
                self.swapping ^= self.random.bool();
                world.send(Event::StoreChanged);
            }
            96..98 => world.send(Event::Terminate),
            98 => self.end_server(Exit::Withdrawn),
            _ => self.end_successor(Exit::Unrecoverable("this kernel cannot try twice")),
        }
    }

    fn note(&mut self, exit: Exit) {
        let world = &mut self.world;
        world.crashes_in_a_row += u32::from(exit == Exit::Crashed);
        world.withdrawn |= exit == Exit::Withdrawn;
        world.doomed |= matches!(exit, Exit::Unrecoverable(_));
    }

    fn end_server(&mut self, exit: Exit) {
        if self.world.server.take().is_some() {
            if exit != Exit::Crashed {
                self.world.crashes_in_a_row = 0;
            }
            self.note(exit);
            self.world.send(Event::ServerExited(exit));
        }
    }

    fn end_successor(&mut self, exit: Exit) {
        let possible = exit == Exit::Ended || self.world.successor == Some(Successor::Activating);
        if possible && self.world.successor.take().is_some() {
            self.note(exit);
            let error = Error::KilledStarting("server");
            self.world.send(Event::StartFailed(StartFailure { exit, error }));
        }
    }

    fn possible_progress(&self) -> Vec<Progress> {
        let world = &self.world;
        let can_end = |task: &Task| match task {
            Task::Exec(_) => true,
            Task::WriteBack { serving: false, .. } => true,
            Task::WriteBack { mode, .. } if world.in_use && *mode != CloseMode::Force => true,
            // Their requests need a server, or to be failed.
            Task::WriteBack { .. }
            | Task::FinishOpening
            | Task::Dismantle
            | Task::ReleaseServer => {
                world.disconnected
                    || world.withdrawn
                    || !world.stalled && world.server == Some(Server::Serving)
            }
            _ => !world.stalled,
        };
        let successor = world.successor.filter(|stage| match stage {
            Successor::Prepared => false,
            Successor::Activating => !world.stalled,
            Successor::Preparing | Successor::Killed => true,
        });
        let drained = world.server == Some(Server::Stopping) && !world.stalled;
        let mut all: Vec<_> =
            world.tasks.iter().copied().filter(can_end).map(Progress::Task).collect();
        all.extend(successor.map(Progress::Successor));
        all.extend(drained.then_some(Progress::Drained));
        all.extend((world.stalled != world.stall_reported).then_some(Progress::StallReport));
        // A timer may fire before anything else, since all else may be slow.
        all.extend(world.timers.iter().copied().map(Progress::Timer));
        all
    }

    fn make(&mut self, progress: Progress) {
        let world = &mut self.world;
        match progress {
            Progress::Successor(Successor::Preparing) if !world.starts_fail => {
                world.successor = Some(Successor::Prepared);
                world.send(Event::Prepared);
            }
            Progress::Successor(Successor::Activating) => {
                (world.successor, world.server) = (None, Some(Server::Serving));
                world.send(Event::Activated);
                self.finish_exec();
                if self.crashing && !self.world.exited {
                    self.end_server(Exit::Crashed);
                }
            }
            Progress::Successor(_) => self.end_successor(Exit::Ended),
            Progress::Drained => self.end_server(Exit::Ended),
            Progress::Task(task) => self.finish(task),
            Progress::Timer(timer) => {
                world.timers.remove(&timer);
                world.send(Event::Timer(timer));
            }
            Progress::StallReport => {
                world.stall_reported = world.stalled;
                world.send(Event::Stalled(world.stalled));
            }
        }
    }

    /// An exec is over before the keeper looks at anything else.
    fn finish_exec(&mut self) {
        while let Some(&task @ Task::Exec(_)) = self.world.tasks.last() {
            self.finish(task);
        }
    }

    fn finish(&mut self, task: Task) {
        let world = &mut self.world;
        world.tasks.remove(&task);
        let result = match task {
            Task::Inspect => {
                world.doomed |= self.header_replaced;
                let fatal = self.header_replaced.then_some("its header was overwritten");
                let warnings =
                    self.store_deleted.then(|| "deleted".to_owned()).into_iter().collect();
                world.holds_swap = self.swapping;
                return world.send(Event::Inspected(Findings {
                    holds_swap: self.swapping,
                    has_lost_keyslots: false,
                    fatal,
                    deleted: self.store_deleted,
                    warnings,
                }));
            }
            Task::Exec(client) if self.random.u8(..4) > 0 => {
                let deferred_close = world.status.as_ref().is_some_and(|it| it.deferred_close);
                let (has_key, serving) = (world.has_key, world.server.is_some());
                let origin = Origin::Refresh;
                world.crashes_in_a_row = 0;
                return world.start(Initial {
                    origin,
                    client,
                    has_key,
                    serving,
                    deferred_close,
                    recoverable: true,
                });
            }
            Task::Exec(_) => {
                if self.random.u8(..4) == 0 {
                    world.has_key = false;
                    world.send(Event::KeyLost);
                }
                Err(std::io::Error::other("cannot start the keeper").into())
            }
            Task::WriteBack { mode: CloseMode::Force, .. } => Ok(None),
            Task::WriteBack { .. } if world.in_use => {
                Err(frontend::Error::InUse("mounted".into()).into())
            }
            Task::WriteBack { .. } => {
                world.written_back = true;
                Ok(None)
            }
            Task::Flush => {
                world.flushed = true;
                Ok(None)
            }
            Task::Dismantle => {
                let shutdown =
                    if world.shutting_down { Shutdown::AwaitsVolumes } else { Shutdown::NotBegun };
                return world.send(Event::Dismantled(Some(shutdown)));
            }
            Task::OfferWriteTurn if self.random.bool() => Err(Error::TryAgain),
            Task::FinishOpening => {
                let is_awaited = world.status.as_ref().is_some_and(|it| it.phase != Phase::Closing);
                world.opened = is_awaited && !world.withdrawn;
                Ok(None)
            }
            Task::OfferWriteTurn | Task::ReleaseServer | Task::Disconnect | Task::Resize => {
                Ok(None)
            }
        };
        world.send(Event::Finished(task, result));
    }

    fn step(&mut self, upsets_in_100: u8) {
        let possible = self.possible_progress();
        match self.random.choice(possible) {
            Some(progress) if self.random.u8(..100) >= upsets_in_100 => self.make(progress),
            _ if upsets_in_100 == 0 => {}
            _ => self.upset(),
        }
        self.finish_exec();
    }

    /// Lets things take their course, with no further upset, until `done` or the keeper's exit.
    fn run_until(&mut self, what: &str, done: impl Fn(&World) -> bool) {
        let reached = (0..5000).any(|_| {
            self.world.exited || done(&self.world) || {
                self.step(0);
                false
            }
        });
        assert!(reached, "it never came to pass that {what}: {:#?}", self.world);
    }

    /// Returns the phase that the upsets left it in.
    fn play(&mut self) -> Option<Phase> {
        let upsets_in_100 = self.random.u8(2..50);
        for _ in 0..self.random.u8(10..120) {
            if !self.world.exited {
                self.step(upsets_in_100);
            }
        }
        let force = Some(Command::Close(CloseMode::Force));
        self.run_until("a forced close was answered, whatever the store does", |world| {
            !world.clients.values().any(|command| *command == force)
        });

        let world = &mut self.world;
        (world.stalled, world.starts_fail, world.directory_full) = (false, false, false);
        self.crashing = false;
        self.run_until("every command was answered, and I/O either flows or fails", |world| {
            let standby = (world.holds_swap && !world.halted).then_some(Successor::Prepared);
            let serving = world.server == Some(Server::Serving) && world.successor == standby;
            let suspended = !world.has_key && !world.halted && !world.withdrawn;
            let told = world.saved_status == world.status && !world.stall_reported;
            world.clients.is_empty() && told && (serving || suspended || world.disconnected)
        });
        let phase =
            self.world.status.as_ref().map(|status| status.phase).filter(|_| !self.world.exited);

        // A suspended disk may hold unwritten data, and is rightly kept open.
        if !self.world.exited && !self.world.has_key {
            self.command(Command::Resume);
        }
        if !self.world.exited {
            // What nothing frees must not hold up the shutdown either.
            let stays_in_use = self.world.in_use && self.random.bool();
            (self.world.in_use, self.world.shutting_down) = (stays_in_use, true);
            self.world.send(Event::Terminate);
            self.run_until("the keeper ended at shutdown", |world| world.exited);
            assert!(stays_in_use || !self.world.left, "an unused volume was left open");
        }
        phase
    }
}

#[test]
fn no_history_breaks_a_rule() {
    let mut endings = BTreeMap::new();
    for seed in 0..HISTORIES {
        let phase = std::panic::catch_unwind(|| History::new(seed).play());
        let phase =
            phase.unwrap_or_else(|_| panic!("the history with the seed {seed} broke a rule"));
        *endings.entry(format!("{phase:?}")).or_insert(0) += 1;
    }
    // The rules would be easy to keep in histories that never got anywhere.
    for ending in ["None", "Some(Active)", "Some(Suspended)", "Some(Failed)"] {
        assert!(endings.get(ending) > Some(&(HISTORIES / 100)), "{endings:?}");
    }
}
