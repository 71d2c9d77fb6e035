mod batches;
mod deciding;
mod replicas;
mod sampling;
mod trigger;
