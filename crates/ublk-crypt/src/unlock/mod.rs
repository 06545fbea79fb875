//! Which sources of a key are tried, and in what order.
