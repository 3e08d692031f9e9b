mod decisions;
mod ends;
mod flow;
mod frames;
mod remotedialer;
mod rig;
