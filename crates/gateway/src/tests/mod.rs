mod certificates;
mod forge;
mod limits;
mod properties;
mod rig;
mod settings;
mod streams;
mod trust;
