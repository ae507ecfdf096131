//! Drives the program as a user would, on generated models, with no network and no peer.

mod calibrate;
mod convert;
mod deployment;
mod evaluate;
mod generate;
mod inspect;
mod quantize;
mod real_model;
mod repack;
mod support;
mod toolbox;
#[path = "../../tools/toy/mod.rs"]
mod toy;
mod writing;
