//! The atomics that a ring is built with in unit tests.
//!
//! Loom's atomics cannot lie in mapped memory. So within [`model`], each address stands for one of
//! loom's, which reorders accesses as a weakly ordered CPU may. Elsewhere these are the usual ones.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{self, Ordering};

type Word = Rc<loom::sync::atomic::AtomicU32>;

thread_local! {
    /// All of loom's threads run on the thread that called [`model`].
    static WORDS: RefCell<HashMap<usize, Word>> = RefCell::default();
}

/// Runs `test` in every order that the memory model allows. `memory` starts each run as zeros.
pub(super) fn model(memory: Range<usize>, test: impl Fn() + Send + Sync + 'static) {
    loom::model(move || {
        WORDS.set(memory.clone().step_by(2).map(|address| (address, Word::default())).collect());
        test();
        WORDS.take();
    });
}

fn modelled<T>(place: &T) -> Option<Word> {
    WORDS.with_borrow(|words| words.get(&std::ptr::from_ref(place).addr()).cloned())
}

pub(super) fn fence(order: Ordering) {
    match WORDS.with_borrow(HashMap::is_empty) {
        true => atomic::fence(order),
        false => loom::sync::atomic::fence(order),
    }
}

macro_rules! define {
    ($name:ident, $integer:ty) => {
        #[repr(transparent)]
        pub(super) struct $name(atomic::$name);

        impl $name {
            /// # Safety
            ///
            /// As for the standard library's.
            pub unsafe fn from_ptr<'a>(place: *mut $integer) -> &'a Self {
                // SAFETY: the caller vouches for the place, and the layouts are the same.
                unsafe { &*place.cast() }
            }

            pub fn load(&self, order: Ordering) -> $integer {
                match modelled(self) {
                    Some(word) => word.load(order) as $integer,
                    None => self.0.load(order),
                }
            }

            pub fn store(&self, value: $integer, order: Ordering) {
                match modelled(self) {
                    Some(word) => word.store(value.into(), order),
                    None => self.0.store(value, order),
                }
            }
        }
    };
}

define!(AtomicU16, u16);
define!(AtomicU32, u32);
