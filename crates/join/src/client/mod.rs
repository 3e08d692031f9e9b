//! The joining machine's end.

mod certificates;
mod contact;
mod enrolment;
mod error;
mod membership;
mod peer;
mod plain;
mod race;
mod versions;

pub use certificates::Certified;
pub use enrolment::{Enrolment, Found};
pub use error::JoinError;
pub use membership::Membership;
pub use peer::Peer;
