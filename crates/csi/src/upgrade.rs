//! Taking over from an earlier driver: clearing away what it left half done, and moving its volumes
//! to our `ublk-crypt`.

use std::time::Duration;
use std::{fs, thread};

use ublk_crypt::daemon::VolumeInfo;
use ublk_crypt::sys::retry_for;
use ublk_crypt::volumes::Label;

use crate::driver::Driver;
use crate::error::{Result, log};

const RETRY_INTERVAL: Duration = Duration::from_secs(60);

impl Driver {
    /// Returns once all is done. A volume that cannot move goes on as it was meanwhile.
    pub(crate) fn take_over(&self) {
        while !self.try_to_take_over() {
            thread::sleep(RETRY_INTERVAL);
        }
    }

    fn try_to_take_over(&self) -> bool {
        let catalogs = [&self.volumes, &self.snapshots, &self.inline];
        let cleared = catalogs.iter().try_for_each(|catalog| catalog.clear_drafts());
        let tidied = cleared
            .map_err(Into::into)
            .and(self.remove_lost_inline())
            .inspect_err(|error| log(error));
        self.move_volumes().inspect_err(|error| log(error)).unwrap_or(false) && tidied.is_ok()
    }

    /// Returns whether all have moved.
    fn move_volumes(&self) -> Result<bool> {
        let (program, volumes) = (fs::read(&self.host.program)?, self.open_volumes()?);
        Ok(thread::scope(|scope| {
            let mut moves = Vec::new();
            for (id, volume) in volumes.iter().filter(|(_, it)| !runs(it, &program)) {
                let moving = scope.spawn(|| self.move_volume(id, volume));
                // One at a time, since each has two servers for a moment, unless one is stalled.
                retry_for(RETRY_INTERVAL, || moving.is_finished().then_some(()));
                moves.push(moving);
            }
            moves.into_iter().all(|moving| moving.join().unwrap_or(false))
        }))
    }

    fn move_volume(&self, id: &Label, volume: &VolumeInfo) -> bool {
        let moved = self.host.refresh(volume.name());
        match &moved {
            Ok(()) => log(format_args!("{id} has moved to this version")),
            Err(error) => log(format_args!("{id} stays with an earlier version for now: {error}")),
        }
        moved.is_ok()
    }
}

fn runs(volume: &VolumeInfo, program: &[u8]) -> bool {
    [volume.keeper(), volume.server()].iter().flatten().all(|process| {
        fs::read(format!("/proc/{}/exe", process.pid)).is_ok_and(|running| running == program)
    })
}
