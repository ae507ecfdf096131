//! Charges minijinja's fuel for the work that this crate's filters and methods do.
//!
//! Fuel is the budget that limits a template's time and memory; see `chat::sandbox`. minijinja charges for its own
//! instructions, and for a result only after it has been built. A filter that loops, or that could build a huge string,
//! must therefore charge or check for itself.

use minijinja::{Error, State};

/// minijinja charges one unit of fuel for this many bytes of text.
const BYTES_PER_FUEL_UNIT: usize = 64;

/// Consumes the fuel for processing `bytes` bytes, rounded up to a whole unit. Fails if the fuel runs out.
pub(super) fn charge_fuel(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(bytes.div_ceil(BYTES_PER_FUEL_UNIT) as u64)
}

/// Fails unless the remaining fuel covers a result of `bytes` bytes, so that a result which is too large is never
/// allocated. On success it consumes nothing, since minijinja charges for the result itself.
pub(super) fn require_fuel_for(state: &State, bytes: usize) -> Result<(), Error> {
    if let Some((_consumed, remaining)) = state.fuel_levels()
        && (bytes / BYTES_PER_FUEL_UNIT) as u64 > remaining
    {
        // This charge fails with minijinja's own out-of-fuel error.
        return charge_fuel(state, bytes);
    }
    Ok(())
}
