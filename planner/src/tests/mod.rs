mod builds;
mod histories;
mod queueing;
mod recovery;
mod scaling;
mod world;
