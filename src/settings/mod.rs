//! Configuring a cache: the builder, the environment, and the defaults.

mod declare;
mod parse;
mod resolve;
mod table;

pub use declare::Setting;
pub use table::Builder;
