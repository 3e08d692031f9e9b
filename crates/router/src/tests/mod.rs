mod failover;
mod lifecycle;
mod matching;
mod patience;
mod requests;
mod rig;
mod secure;
mod streams;
