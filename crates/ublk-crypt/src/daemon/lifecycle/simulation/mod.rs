//! Seeded histories of bad luck. `world` plays the keeper's surroundings and checks each action
//! against the rules; `histories` chooses what happens, and checks how things end.

mod histories;
mod world;
