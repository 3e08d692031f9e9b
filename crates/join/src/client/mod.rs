//! The node's end of joining.

mod contact;
mod enrolment;
mod error;

pub use enrolment::{Enrolment, Membership};
pub use error::JoinError;
