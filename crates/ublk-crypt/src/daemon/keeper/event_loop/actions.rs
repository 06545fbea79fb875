//! Carries out the state machine's actions.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::{Done, Keeper, Resources};
use crate::daemon::keeper::control::Payload;
use crate::daemon::lifecycle::*;
use crate::daemon::{sandbox, systemd};

impl Keeper {
    pub(super) fn act(&mut self, action: Action) {
        let Resources { volume, servers, tasks, control, monitor, .. } = &mut self.held;
        match action {
            Action::Spawn(purpose) => {
                self.events.extend(servers.spawn(purpose, volume, self.key.as_ref(), monitor))
            }
            Action::Activate(purpose) => {
                sandbox::protect_from_oom_killer();
                let activate = servers.activation(purpose, volume.clone());
                tasks.add(true, || Done::Activation(activate()));
            }
            Action::Discard => servers.discard(),
            Action::StopServer => {
                let stop = servers.stopping(volume.clone());
                tasks.add(false, || {
                    stop();
                    Done::StopSent
                });
            }
            Action::Run(task) => self.start_task(task),
            Action::TakeKey(client) => match control.take_payload(client) {
                Payload::Key(key) => self.key = Some(key),
                _ => self.events.push_back(Event::KeyLost),
            },
            Action::WipeKey => self.key = None,
            Action::Halt => volume.shared.halted.store(true, Relaxed),
            Action::RevertTuning => {
                if let Some(tuning) = self.earlier_tuning.take() {
                    volume.record.set_tuning(tuning);
                    self.save();
                }
            }
            Action::SetTimer(timer, delay) => {
                self.timers.insert(timer, Instant::now() + delay);
            }
            Action::Publish(status) => self.publish(status),
            Action::Log(message) => volume.log(message),
            Action::Reply(Self::FOREGROUND, Ok(_)) => {
                println!("{}", volume.record.path().display());
                systemd::notify_ready();
            }
            Action::Reply(Self::FOREGROUND, Err(error)) => volume.log(error),
            Action::Reply(client, reply) => {
                // Whichever way a refresh went, it is over.
                self.earlier_tuning = None;
                control.reply(client, reply);
            }
            Action::Exit { .. } | Action::Leave => unreachable!("`run` takes it"),
        }
    }

    fn publish(&mut self, Status { phase, reasons, deferred_close, standby }: Status) {
        if phase == Phase::Closing {
            self.note_earlier_errors();
        }
        let record = &mut self.held.volume.record;
        (record.phase, record.deferred_close, record.standby) = (phase, deferred_close, standby);
        record.trouble = Some(reasons.join("; ")).filter(|reasons| !reasons.is_empty());
        self.save();
    }
}
