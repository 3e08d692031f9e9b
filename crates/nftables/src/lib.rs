//! Coracle's one nftables table, `inet coracle`, shared by parts that each heal on their own.
//!
//! An owner describes its [`Part`] as a [`Ruleset`], follows small changes with an [`Update`], and replaces the part
//! whenever [`Part::damaged`] returns. Text goes to the kernel through `nft`; reading uses netlink, where names can be
//! had without elements.
//!
//! For every transaction `nft` reads the table's chains (about 3 ms a thousand) and the elements of its interval
//! sets, but no other elements. So what grows with the cluster is best kept in plain maps.

mod census;
mod error;
mod events;
mod inventory;
mod keeper;
mod listing;
mod netlink;
mod nft;
mod pace;
mod plan;
mod ruleset;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod update;

pub use error::Error;
pub use inventory::{TableId, filtering_tables, has_chain, tables};
pub use nft::list_as_json;
pub use ruleset::Ruleset;
pub use table::{Part, Table};
pub use update::Update;

/// Our table, as `nft` names it.
pub const TABLE: &str = "inet coracle";
